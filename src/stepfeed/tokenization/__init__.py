"""A record -> tokens and labels."""
