"""Ray: joining a cluster, and a snapshot as a Ray Data dataset."""
