"""Sources, steps, models and loaders, and the thin Prefect tasks around them."""
