"""Datasets, collation and samplers. The only importer of PyTorch."""
