"""Work out what a run has to compute. With built-in steps this needs neither torch nor Prefect."""
