"""Lance tables, commits, leases, page layout and upkeep. The only importer of Lance."""
