"""List, open and read a source's files, on a disk, in an archive or behind a URL."""
