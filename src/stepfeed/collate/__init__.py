"""Samples -> the arrays of a micro-batch."""
