"""Decode an image's boxes and outlines."""
