"""How many games are ready. Writers take a number first, so the newest may be on their way."""

import logging
import time

from stepfeed.stores.bigtable.layout import State, read_counts, read_counts_of, read_state
from stepfeed.stores.bigtable.ledger import Blocks, count_settled, rolled_back
from stepfeed.stores.bigtable.table import Table

_FIRST_LOOK = 256  # games; a look goes further back only while it finds writers at work


class Arrivals:
    """Clocks decide only how long to wait here. What a game counts for is up to the ledger."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._counter = 0
        self._ready = 0
        self._missed_at: dict[int, float] = {}
        self._watermark_told = 0

    def state(self, newest: Blocks) -> State:
        """Return the table's state, if it still covers the blocks, which were read before it."""
        reached = max(self._counter, count_settled(newest) - 1)
        state = read_state(self._table)
        if state.counter < reached:
            raise rolled_back(
                self._table, f"its counter fell from {reached:,} to {state.counter:,}"
            )
        self._counter = state.counter
        return state

    def count(self, newest: Blocks) -> int:
        """Return the first game that is still worth waiting for."""
        state = self.state(newest)
        if state.final_count is not None:
            return state.final_count
        if self._table.address.archive:
            return self.claimed(state)
        ready = max(self._ready, count_settled(newest))
        if state.counter >= state.watermark:
            ready = self._first_awaited(ready, state)
        elif self._watermark_told != state.watermark:
            self._watermark_told = state.watermark
            logging.getLogger("stepfeed").warning(
                "stepfeed: %s holds new games back until its counter, now %d, reaches the "
                "watermark of %d; require_fresh_games(0) lifts it",
                self._table.address,
                state.counter,
                state.watermark,
            )
        self._ready = max(self._ready, ready)
        return self._ready

    def claimed(self, state: State) -> int:
        """Return the count if no more come. Only live writers use the counter's own number."""
        return state.counter + len(read_counts_of(self._table, [state.counter]))

    def _first_awaited(self, ready: int, state: State) -> int:
        now, grace = time.time(), self._table.address.grace
        awaited = stop = state.counter + 1
        claimed_by = state.counted_at / 1000  # a game was claimed before any later one was written
        missed_at, reach = {}, _FIRST_LOOK
        while stop > ready:
            first = max(ready, stop - reach)
            counts = read_counts(self._table, [(first, stop)])
            for game in reversed(range(first, stop)):
                if game in counts:
                    claimed_by = min(claimed_by, counts[game].written / 1000)
                elif game == state.counter:
                    awaited = game
                elif game > 0:  # live writers start from 1
                    missed_at[game] = self._missed_at.get(game, now)  # for clocks that run ahead
                    if now - min(claimed_by, missed_at[game]) < grace:
                        awaited = game
            if awaited >= min(stop, state.counter):
                break
            stop, reach = first, reach * 2
        self._missed_at = missed_at
        return awaited
