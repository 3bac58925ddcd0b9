"""A version of a dataset, as users read it."""
