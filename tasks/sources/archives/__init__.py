"""zip and tar files, which are read where they lie."""
