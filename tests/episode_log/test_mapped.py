from pathlib import Path

import pytest

from stepfeed.errors import StoreError
from stepfeed.storage.mapping import map_file


def test_a_mapping_holds_no_descriptor_and_outlives_its_file(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"abc")
    map_file(path)
    descriptors = len(list(Path("/dev/fd").iterdir()))
    buffers = [map_file(path) for _ in range(100)]
    path.unlink()
    assert len(list(Path("/dev/fd").iterdir())) < descriptors + 50
    assert buffers[-1].to_pybytes() == b"abc"


def test_an_empty_file_maps_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "empty").touch()
    assert map_file(tmp_path / "empty").size == 0
    with pytest.raises(StoreError, match=r"cannot read .*absent"):
        map_file(tmp_path / "absent")
