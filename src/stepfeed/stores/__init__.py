"""Sizes and rows by number: one module for each kind of store."""
