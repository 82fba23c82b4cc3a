"""Turning what users give into committed rows."""
