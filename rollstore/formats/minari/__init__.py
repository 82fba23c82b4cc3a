"""Minari datasets. Minari itself is not needed, and no environment is ever made."""
