"""Files on this machine, and objects behind a URL."""
