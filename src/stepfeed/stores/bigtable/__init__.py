"""Games in a Google Cloud Bigtable, in Minigo's layout. Needs the `bigtable` extra."""

from typing import TYPE_CHECKING

from stepfeed.errors import SettingError
from stepfeed.stores.bigtable.address import parse_url
from stepfeed.stores.bigtable.emulator import Emulator

if TYPE_CHECKING:
    from stepfeed.stores.bigtable.store import BigtableStore

__all__ = ["Emulator", "open_bigtable"]


def open_bigtable(url: str, *, create: bool = False) -> "BigtableStore":
    """Open `bigtable://project/instance/table`. With `create`, make the table if there is none.

    >>> with Emulator():
    ...     games = open_bigtable("bigtable://demo/local/games", create=True)
    ...     games.append({"move": [4, 0, 8], "outcome": [1.0, -1.0, 1.0]})
    ...     len(games.episode_rows(1, 2))
    1
    3
    """
    address = parse_url(url)
    try:
        from stepfeed.stores.bigtable import layout, store, table
    except ImportError as error:
        raise SettingError(
            f"{address} needs Google's client ({error}): install stepfeed's `bigtable` extra"
        ) from error

    connection = table.Table(address)
    if create and not connection.exists():  # the service allows few calls to create one
        connection.create(layout.FAMILIES)
    layout.read_state(connection)  # a wrong name fails here, and not in the middle of a run
    return store.BigtableStore(address)
