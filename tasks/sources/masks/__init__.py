"""A whole number for each pixel of an image."""
