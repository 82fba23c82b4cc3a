"""Snapshots, and gathering from memory-mapped files."""
