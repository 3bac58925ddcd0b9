"""Files that `tensorprep export` wrote, as a source."""
