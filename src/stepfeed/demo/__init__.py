"""The starter project that `stepfeed demo` writes."""
