"""Pretrained models: `card` identifies one without loading it, and `loading` builds it."""
