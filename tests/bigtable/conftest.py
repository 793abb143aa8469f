import uuid

import pytest

from stepfeed.stores.bigtable import Emulator, open_bigtable


@pytest.fixture(scope="package", autouse=True)
def emulator():
    """With its host set, the client is anonymous, exports no metrics and contacts nothing else."""
    with Emulator() as running:
        yield running


@pytest.fixture
def url():
    """A new, empty table."""
    url = f"bigtable://test/local/{uuid.uuid4().hex}"
    open_bigtable(url, create=True)
    return url


@pytest.fixture
def minigo(url):
    from bigtable.minigo_table import MinigoTable

    with MinigoTable(url) as table:
        yield table
