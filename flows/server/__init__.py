"""Find, start and talk to a Prefect server."""
