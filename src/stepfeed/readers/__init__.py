"""A file -> records."""
