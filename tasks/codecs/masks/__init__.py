"""Decode segmentation masks."""
