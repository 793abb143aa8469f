"""The ledger: how many moves each game counts for, decided once for every rank and replay.

A game may turn up between two readers' looks, so no reader goes by what it sees. It proposes
what it sees, in a cell that only the first can write, and goes by that cell. A row holds a block
of games, as runs that each start where the last one stopped.
"""

import secrets
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from stepfeed.errors import StoreError
from stepfeed.stores.bigtable.layout import Count, find_oldest, read_counts, read_counts_of
from stepfeed.stores.bigtable.table import ColumnId, Row, Table

BLOCK = 1024
_FORMAT = 1
_GAME = np.dtype([("moves", "<i4"), ("written", "<i8")])  # all zero for a game that was given up
_LAST_BLOCK = 9_999_999
_WITNESSES = 3  # more than one, since Minigo's rollback spares the very last game

Games = NDArray[np.void]
Blocks = dict[int, Games]


class Ledger:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._blocks: Blocks = {}
        self._widest = 0  # window so far, in blocks; those further back are dropped

    def settle(self, first: int, stop: int) -> Games:
        """Return games [first, stop). Those that are neither settled nor there are given up."""
        if first == stop:
            return np.empty(0, _GAME)
        numbers = range(first // BLOCK, (stop - 1) // BLOCK + 1)
        blocks = {number: self._blocks.get(number, np.empty(0, _GAME)) for number in numbers}

        def length(number: int) -> int:
            return min(BLOCK, stop - number * BLOCK)

        def short() -> list[int]:
            return [number for number in numbers if len(blocks[number]) < length(number)]

        blocks.update(self._read(short()))
        # Ranks that start together each take another order, and so share the work.
        unsettled = sorted(short(), key=lambda _: secrets.randbits(32))
        settled = self._table.side_by_side(lambda n: self._settle(n, length(n)), unsettled)
        blocks.update(zip(unsettled, settled, strict=True))
        self._widest = max(self._widest, len(numbers))
        near = range(numbers.stop - self._widest, numbers.stop)
        self._blocks = {n: games for n, games in (self._blocks | blocks).items() if n in near}
        start = numbers.start * BLOCK
        return np.concatenate(list(blocks.values()))[first - start : stop - start]

    def count_of(self, game: int) -> Count | None:
        """Return what a game counts for, or None if it is not settled."""
        number, place = divmod(game, BLOCK)
        games = self._blocks.get(number)
        if games is None or place >= len(games):
            games = self._read([number]).get(number)
        return Count(*games[place].item()) if games is not None and place < len(games) else None

    def newest(self, below: int = _LAST_BLOCK) -> Blocks:
        """Return the last two blocks, the newer first."""
        return self._parse(self._table.head((_key(below - 1), _key(0) + b"\0"), limit=2))

    def check_witnesses(self, newest: Blocks) -> None:
        """Raise if a rollback took the last games that were settled, even if others came since."""
        witnesses = _counts_in(newest, last=_WITNESSES)
        now = read_counts_of(self._table, witnesses)
        changed = [game for game, count in witnesses.items() if now.get(game) != count]
        # One count that is newer and no different comes from a writer that tried again.
        if len(changed) == _WITNESSES or not all(
            game in now and now[game].moves == witnesses[game].moves for game in changed
        ):
            raise rolled_back(self._table, f"game {min(changed):,} is gone or written anew")

    def first_kept(self) -> int:
        """Return the game before which old ones were deleted to free their space, or 0."""
        oldest = find_oldest(self._table)
        is_unchanged = self.count_of(oldest) == read_counts_of(self._table, [oldest]).get(oldest)
        return oldest if is_unchanged else 0

    def forget_rolled_back(self, counter: int) -> int:
        """Unsettle the games from the first that has changed. Return how many stay settled."""
        since = min(counter + 1, count_settled(self.newest()))
        first_kept = self.first_kept()
        if first_kept > counter:  # the rollback took all but the game that it spares
            first_kept = 0
        blocks: Blocks = {}
        for pair in self._backwards():
            blocks.update(pair)
            settled = {
                game: count for game, count in _counts_in(pair).items() if game >= first_kept
            }
            now = read_counts_of(self._table, settled)
            changed = [game for game, count in settled.items() if now.get(game) != count]
            since = min([since, *changed])
            if not changed and min(pair) * BLOCK < since:
                break
        rows = {}
        for number, games in blocks.items():
            if len(kept := games[: max(since - number * BLOCK, 0)]) < len(games):
                rows[_key(number)] = {_run(0): _encode(kept)} if len(kept) else {}
        self._table.write(rows, replace=True)
        self._blocks = {}
        return since

    def _backwards(self) -> Iterator[Blocks]:
        below = _LAST_BLOCK
        while below and (pair := self.newest(below)):
            yield pair
            below = min(pair)

    def _settle(self, number: int, length: int) -> Games:
        start = number * BLOCK
        while len(games := self._read([number]).get(number, np.empty(0, _GAME))) < length:
            run = np.zeros(length - len(games), _GAME)
            first = start + len(games)
            for game, count in read_counts(self._table, [(first, start + length)]).items():
                run[game - first] = count
            if self._table.address.archive:
                return np.concatenate([games, run])
            self._table.write_once(_key(number), _run(len(games)), _encode(run))
        return games

    def _read(self, numbers: list[int]) -> Blocks:
        return self._parse(self._table.read(map(_key, numbers), ()))

    def _parse(self, rows: Mapping[bytes, Row]) -> Blocks:
        return {_LAST_BLOCK - int(key[-7:]): self._decode(key, row) for key, row in rows.items()}

    def _decode(self, key: bytes, row: Row) -> Games:
        runs, length = [np.empty(0, _GAME)], 0
        while cell := row.get(_run(length).name):
            version, body = int.from_bytes(cell.value[:1]), cell.value[1:]
            where = f"row {key.decode()} of {self._table.address}"
            if version > _FORMAT:
                raise StoreError(
                    f"{where} has format {version}, and this stepfeed reads up to {_FORMAT}: "
                    "upgrade stepfeed"
                )
            if not body or len(body) % _GAME.itemsize:
                raise StoreError(f"{where} is damaged: restore it, or delete it and lose replays")
            runs.append(np.frombuffer(body, _GAME))
            length += len(runs[-1])
        return np.concatenate(runs)


def count_settled(newest: Blocks) -> int:
    return max((number * BLOCK + len(games) for number, games in newest.items()), default=0)


def _counts_in(blocks: Blocks, last: int = 2 * BLOCK) -> dict[int, Count]:
    """Return the counts of the `last` games in the blocks that have moves."""
    counts = [
        (number * BLOCK + place, Count(*blocks[number][place].item()))
        for number in sorted(blocks)
        for place in np.flatnonzero(blocks[number]["moves"])[-last:].tolist()
    ]
    return dict(counts[-last:])


def rolled_back(table: Table, evidence: str) -> StoreError:
    return StoreError(
        f"{table.address} was rolled back or lost games: {evidence}. To go on with what it holds "
        f"now, call stepfeed.open_bigtable({str(table.address)!r}).accept_rollback(), and resume "
        "from a state that is older than the game which that returns"
    )


def _key(block: int) -> bytes:
    return b"stepfeed_games_%07d" % (_LAST_BLOCK - block)  # newest first, as scans run forwards


def _run(place: int) -> ColumnId:
    return ColumnId("metadata", f"from_{place:04d}")


def _encode(games: Games) -> bytes:
    return bytes([_FORMAT]) + games.tobytes()
