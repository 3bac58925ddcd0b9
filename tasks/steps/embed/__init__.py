"""The embed step: a model turns each row into a vector."""
