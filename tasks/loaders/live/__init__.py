"""A loader's `transform`, which is applied to each sample as it is read."""
