"""Show runs of the calling process on a server, now or later. It needs no Prefect or torch."""
