"""Carry a plan out as Prefect tasks."""
