"""A run seen beforehand or afterwards: its forecast, and any one step."""
