"""One module for each kind of data, and one table that picks it."""
