"""Carry a task out. Nothing here knows of Prefect, or of any one kind of step."""
