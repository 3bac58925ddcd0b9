"""Datasets and DataLoaders over a stored version."""
