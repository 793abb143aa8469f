"""Bytes: files, mappings, atomic writes and locks."""
