"""A function of the user's as a step."""
