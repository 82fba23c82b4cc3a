"""Batch samplers: which items come in what order, for each rank."""
