"""Tensor files outside a store: saving, loading and inspecting them."""
