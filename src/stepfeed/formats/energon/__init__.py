"""Megatron Energon's prepared folders: WebDataset shards, their indexes, and `.nv-meta`."""
