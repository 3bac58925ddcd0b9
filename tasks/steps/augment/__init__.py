"""The augment step: each training row is transformed under a seed of its own."""
