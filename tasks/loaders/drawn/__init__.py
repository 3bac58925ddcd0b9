"""Samples that are drawn when they are read: windows, patches, and one child of several."""
