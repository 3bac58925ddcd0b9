"""Checking a store, and freeing space in it."""
