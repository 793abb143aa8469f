import pytest

from stepfeed.indexing import building, updating
from stepfeed.readers import blocks


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a file of some kilobytes behave like one of some gigabytes."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 512)
    monkeypatch.setattr(updating, "SHARD_BYTES", (2048, 2048))
    monkeypatch.setattr(building, "MOST_HELD_BYTES", 2048)
