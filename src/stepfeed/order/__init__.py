"""A recipe -> steps of sample ids, and their state. Knows no layout."""
