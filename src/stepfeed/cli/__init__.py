"""The `stepfeed` command."""
