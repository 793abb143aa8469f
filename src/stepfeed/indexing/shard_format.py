"""The columns of a shard: an Arrow IPC file with one record batch, and a row for each sample."""

TOKENS = "input_ids"  # lists of the narrowest integers that hold them
LABELS = "labels"  # only if some row has its own
TARGETS = "targets"  # beside labels or classes: each row's loss terms
FIELDS = "fields"  # the UTF-8 of a JSON object: masks, a class, and the fields in `keep`

FILE = "file"  # counted from the shard's first file
PLACE = "place"
UNIT = "unit"  # what the place counts, as an index into UNITS
UNITS = ("", "line", "item", "row")

NUMBER_PREFIX = "number:"  # before the name of each field that sizes or a blend asked for

# Whole records are kept in runs, so that each file keeps its own types. The first row of a run
# holds all of it as an Arrow stream, and every row says which of the run it is.
RECORDS = "records"
RECORD_ROW = "record_row"
JSON = "stepfeed:json"  # the only column of a run that was not Arrow to begin with
