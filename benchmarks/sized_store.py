"""A store that has sizes and nothing to read."""

import zlib


class SizedStore:
    def __init__(self, sizes):
        self.sizes = sizes
        self.fingerprint = str(zlib.crc32(sizes))

    def __len__(self):
        return len(self.sizes)

    def read(self, rows):
        return rows.tolist()
