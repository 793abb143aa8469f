"""Sample sizes and a layout -> micro-batches on ranks."""
