"""The recipe: its types, loading and checking."""
