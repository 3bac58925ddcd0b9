"""Batches of rows that differ in shape: as lists, padded, in buckets or packed."""
