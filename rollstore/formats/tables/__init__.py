"""Tables with a row for each step: CSV, Parquet, and the Parquet that an export writes."""
