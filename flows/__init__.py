"""Pipelines, their planning, and the Prefect flow that runs them."""

import os

# Prefect reports usage as soon as it is imported, and so does its server.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
