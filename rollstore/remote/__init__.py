"""Reaching other machines: S3, the local cache of what was fetched, and Ray. None of it needs Lance."""
