"""The audit: every test that has a meaning for some data, and the advice that follows."""
