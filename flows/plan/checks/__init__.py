"""The checks that a run makes before it trusts stored rows."""
