"""What a run makes sure of before it trusts stored rows."""
