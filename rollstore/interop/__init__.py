"""Environments and outside formats."""
