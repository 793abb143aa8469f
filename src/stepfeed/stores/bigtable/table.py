"""Requests to one table: within the service's limits, side by side, and retried for a while."""

import atexit
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from google.api_core import exceptions, retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.cloud.bigtable import data
from google.cloud.bigtable.data import row_filters
from google.cloud.bigtable.data.exceptions import MutationsExceptionGroup
from google.cloud.bigtable.data.read_modify_write_rules import IncrementRule

from stepfeed.errors import StoreError
from stepfeed.stores.bigtable.address import Address
from stepfeed.stores.bigtable.emulator import HOST_VARIABLE

Item = TypeVar("Item")
Result = TypeVar("Result")

KEYS_PER_REQUEST = 256  # far below the service's 512 KiB, so that a batch is read in parallel
_REQUESTS_AT_ONCE = 16
_BYTES_PER_WRITE = 1 << 20
_TRANSIENT = (exceptions.ServiceUnavailable, exceptions.DeadlineExceeded, exceptions.Aborted)


class ColumnId(NamedTuple):
    """What Bigtable calls a column family and a qualifier."""

    family: str
    name: str


class Cell(NamedTuple):
    value: bytes
    written: int  # milliseconds since 1970, by the writer's clock


Row = dict[str, Cell]  # by the column's name
Span = tuple[bytes, bytes]  # keys from the first, up to the second


class _Client(data.BigtableDataClient):
    def _ping_and_warm_instances(self, *args: Any, **kwargs: Any) -> list[BaseException | None]:
        """Skip the warm-up. It waits for ever in an outage, on a thread that the exit waits for."""
        return []


class _Connection(NamedTuple):
    table: Any
    threads: ThreadPoolExecutor


# By process, since neither a channel nor a thread survives a fork. A child keeps its parent's
# entries alive, so that it never closes what the parent is using.
_connections: dict[tuple[int, Address], _Connection] = {}


@atexit.register
def _close_connections() -> None:
    for key in [key for key in _connections if key[0] == os.getpid()]:
        table, threads = _connections.pop(key)
        threads.shutdown(wait=False, cancel_futures=True)
        table.client.close()


class Table:
    def __init__(self, address: Address) -> None:
        self.address = address

    def read(self, keys: Iterable[bytes], columns: Sequence[ColumnId]) -> dict[bytes, Row]:
        """Return the rows that have any of `columns`."""
        return self._query_in_parts("row_keys", sorted(set(keys)), columns)

    def scan(self, spans: Iterable[Span], columns: Sequence[ColumnId] = ()) -> dict[bytes, Row]:
        """Return the rows in `spans`, with all their columns if none is named."""
        ranges = [data.RowRange(start, stop) for start, stop in spans if start < stop]
        return self._query_in_parts("row_ranges", ranges, columns)

    def head(self, span: Span, limit: int, columns: Sequence[ColumnId] = ()) -> dict[bytes, Row]:
        """Return the first `limit` rows that `scan` would."""
        return self._query(columns, row_ranges=data.RowRange(*span), limit=limit)

    def write(self, rows: Mapping[bytes, Mapping[ColumnId, bytes]], replace: bool = False) -> None:
        """Write each row atomically. With `replace`, it loses its other cells."""
        batches: list[list[data.RowMutationEntry]] = []
        room = 0
        for key, cells in rows.items():
            if room <= 0:
                batches.append([])
                room = _BYTES_PER_WRITE
            mutations: list[data.Mutation] = [data.DeleteAllFromRow()] if replace else []
            mutations += [data.SetCell(*column, value) for column, value in cells.items()]
            batches[-1].append(data.RowMutationEntry(key, mutations))
            room -= sum(len(value) for value in cells.values()) + 64 * len(mutations)
        with self._writing() as table:
            self.side_by_side(table.bulk_mutate_rows, batches)

    def write_once(
        self, key: bytes, column: ColumnId, value: bytes, unless: Sequence[ColumnId] = ()
    ) -> None:
        """Set a cell, unless its row has it or one of `unless`. The first writer wins."""
        patient = retry.Retry(
            retry.if_exception_type(*_TRANSIENT), initial=0.05, timeout=self.address.timeout
        )
        with self._writing() as table:
            patient(table.check_and_mutate_row)(
                key, _only([column, *unless]), false_case_mutations=data.SetCell(*column, value)
            )

    def increment(self, key: bytes, column: ColumnId, amount: int) -> int:
        """Add to a counter, and return it. Never retried, since it might then add twice."""
        with self._writing() as table:
            return int(table.read_modify_write_row(key, IncrementRule(*column, amount)).cells[0])

    def exists(self) -> bool:
        try:
            self.read([b"\0"], ())
        except StoreError as error:
            if isinstance(error.__cause__, exceptions.NotFound):
                return False
            raise
        return True

    def create(self, families: Iterable[str]) -> None:
        """Create the table, unless another process just has."""
        import grpc
        from google.cloud import bigtable_admin_v2 as admin

        address = self.address
        newest_only = admin.ColumnFamily(gc_rule=admin.GcRule(max_num_versions=1))
        with self._explaining(), suppress(exceptions.AlreadyExists):
            transport = None
            if (host := address.emulator) is not None:
                connect = admin.BigtableTableAdminClient.get_transport_class("grpc")
                transport = connect(channel=grpc.insecure_channel(host))
            with admin.BigtableTableAdminClient(transport=transport) as client:
                client.create_table(
                    parent=f"projects/{address.project}/instances/{address.instance}",
                    table_id=address.table,
                    table=admin.Table(column_families=dict.fromkeys(families, newest_only)),
                    timeout=address.timeout,
                )

    def side_by_side(self, action: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Run `action`, which may make only single requests, on each item."""
        if len(items) < 2:
            return [action(item) for item in items]
        return list(self._connection().threads.map(action, items))

    def _query_in_parts(
        self, kind: str, items: Sequence[Any], columns: Sequence[ColumnId]
    ) -> dict[bytes, Row]:
        # No items make no request. An empty request would return the whole table.
        parts = [items[at : at + KEYS_PER_REQUEST] for at in range(0, len(items), KEYS_PER_REQUEST)]
        found = self.side_by_side(lambda part: self._query(columns, **{kind: part}), parts)
        return {key: row for rows in found for key, row in rows.items()}

    def _query(self, columns: Sequence[ColumnId], **which: Any) -> dict[bytes, Row]:
        query = data.ReadRowsQuery(row_filter=_only(columns), **which)
        with self._explaining():
            return {
                row.row_key: {
                    cell.qualifier.decode("latin-1"): Cell(
                        cell.value, cell.timestamp_micros // 1000
                    )
                    for cell in row.cells
                }
                for row in self._connection().table.read_rows(query)
            }

    def _connection(self) -> _Connection:
        key = (os.getpid(), self.address)
        if key not in _connections:
            with self._explaining():
                _connections.setdefault(key, _connect(self.address))
        return _connections[key]

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        if self.address.archive:
            raise StoreError(f"{self.address} is open as an archive: remove `archive` to write")
        with self._explaining():
            yield self._connection().table

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn the client's errors into ours."""
        try:
            yield
        except (exceptions.GoogleAPIError, GoogleAuthError, MutationsExceptionGroup) as error:
            raise StoreError(f"{self.address} {self._diagnose(error)}") from error

    def _diagnose(self, error: BaseException) -> str:
        if isinstance(error, MutationsExceptionGroup):
            error = error.exceptions[0].__cause__ or error
        if isinstance(error, BaseExceptionGroup):  # of the attempts at one row
            error = error.exceptions[-1]
        if isinstance(error, exceptions.NotFound):
            return "does not exist: check its name, or make it with open_bigtable(url, create=True)"
        if isinstance(error, GoogleAuthError | exceptions.Unauthenticated):
            return (
                f"needs credentials ({error}): run `gcloud auth application-default login`, "
                f"or set {HOST_VARIABLE} for an emulator"
            )
        if isinstance(error, exceptions.PermissionDenied):
            return (
                f"refused a request ({error}): get the role roles/bigtable.user, "
                "or add ?archive=true to read a finished table without writing to it"
            )
        if isinstance(error, (*_TRANSIENT, exceptions.RetryError)):
            return (
                f"did not answer (timeout={self.address.timeout:g} s; {error}): "
                "when it is back, resume from the last saved state"
            )
        return f"failed a request ({error}): check its column families and its app profile"


def _connect(address: Address) -> _Connection:
    if os.environ.get(HOST_VARIABLE) != address.emulator:  # which the client reads by itself
        raise StoreError(f"{HOST_VARIABLE} has changed since {address} was opened: open it again")
    emulated = address.emulator is not None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Connecting to Bigtable emulator")
        client = _Client(
            project=address.project, credentials=AnonymousCredentials() if emulated else None
        )
    attempt = min(address.timeout, max(20, address.timeout / 3))
    table = client.get_table(
        address.instance,
        address.table,
        address.app_profile,
        default_operation_timeout=address.timeout,
        default_attempt_timeout=attempt,
        default_read_rows_operation_timeout=address.timeout,
        default_read_rows_attempt_timeout=attempt,
        default_mutate_rows_operation_timeout=address.timeout,
        default_mutate_rows_attempt_timeout=attempt,
    )
    return _Connection(table, ThreadPoolExecutor(_REQUESTS_AT_ONCE, "stepfeed-bigtable"))


def _only(columns: Sequence[ColumnId]) -> row_filters.RowFilter:
    """Keep the newest cell of each column, since old ones are collected lazily."""
    newest = row_filters.CellsColumnLimitFilter(1)
    if not columns:
        return newest
    each = [
        row_filters.ColumnRangeFilter(family, name.encode(), name.encode())
        for family, name in columns
    ]
    wanted = row_filters.RowFilterUnion([*each]) if len(each) > 1 else each[0]
    return row_filters.RowFilterChain([newest, wanted])
