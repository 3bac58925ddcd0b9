"""The load step: raw samples become tensors."""
