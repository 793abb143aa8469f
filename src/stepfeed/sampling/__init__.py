"""Shuffles and blends, on plain numbers."""
