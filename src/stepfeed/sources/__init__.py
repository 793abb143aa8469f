"""An opened source: its sizes, targets and pieces."""
