"""Keys, stored runs, formats and their migrations."""
