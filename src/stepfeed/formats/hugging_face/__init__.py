"""Hugging Face datasets, loaded or saved, read by their Arrow columns."""
