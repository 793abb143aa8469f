"""WebDataset's tar shards: neighbouring files with one base name are a sample."""
