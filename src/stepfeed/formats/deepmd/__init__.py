"""DeePMD-kit's systems, read in place. Each frame is a sample."""
