"""Conversations as a field, in one form whatever layout they were saved in."""
