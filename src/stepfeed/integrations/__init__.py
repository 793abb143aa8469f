"""Other people's trainers. Each module imports its own framework."""
