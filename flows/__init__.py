"""Pipelines, their planning, and the flow that runs them. Start reading at `flow.py`."""

import os

# Prefect reports usage as soon as it is imported, and so does its server.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
