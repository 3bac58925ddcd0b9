"""Put plans, runs and versions into words."""
