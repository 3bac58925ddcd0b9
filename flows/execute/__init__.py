"""Carry a plan out as tasks, by Prefect or in the calling process."""
