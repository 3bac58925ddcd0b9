"""The metadata of rows: columns that no step computes, such as a photo's author."""
