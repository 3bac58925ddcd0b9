"""Decode sound and video."""
