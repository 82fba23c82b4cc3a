"""`ingest` and `export`, and sharing their work out among processes."""
