"""The files that a dataset is made of, so that a state can tell that more were appended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stepfeed.storage.file import File


@dataclass(frozen=True, eq=False)
class FileList:
    files: Sequence[File]
    digests: Callable[[], Sequence[str]]  # of each file's content
    file_of: Callable[[int], int]  # a record's
    records: int
    # What the dataset's fingerprint would be, given its first digests and the rows of their files.
    fingerprint: Callable[[Sequence[str], int], str]
    skipped: int = 0  # the records that are not rows

    def counts_with(self, rows: int) -> range:
        """Return how many of the first files may hold just so many rows. Some may hold none."""
        following = rows + self.skipped
        most = self.file_of(following) if following < self.records else len(self.files) - 1
        return range(self.file_of(rows - 1) + 1, most + 1)
