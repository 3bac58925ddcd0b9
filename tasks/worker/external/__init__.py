"""Carry an external step's task out: see what is on record, ask for the rest, and store rows."""
