"""Rows of arrays."""
