"""A reader or generator for each source of data."""
