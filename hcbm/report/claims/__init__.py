"""The rule for each claim. None is to be changed for the sake of its result."""
