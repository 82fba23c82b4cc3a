"""SQL views and selections. The only importer of DuckDB."""
