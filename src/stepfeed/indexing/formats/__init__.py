"""Files -> batches of records, one module a format."""
