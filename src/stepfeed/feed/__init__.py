"""Steps and a layout -> the batches of this rank."""
