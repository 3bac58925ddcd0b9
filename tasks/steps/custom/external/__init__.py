"""A step of the user's that asks a service: calling it, and the forms of its answers."""
