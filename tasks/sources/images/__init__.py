"""Rows that are image files."""
