"""Runs the tasks that a source still needs, in order and with little in flight."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from stepfeed._digest import digest
from stepfeed.errors import StoreError
from stepfeed.indexing.catalog import Catalog, Entry
from stepfeed.indexing.pool import ProcessPool, usable_cores
from stepfeed.indexing.progress import progress_bar
from stepfeed.indexing.settings import IndexSettings
from stepfeed.indexing.stamps import Stamp
from stepfeed.indexing.tasks import Input, Task, run_task, shape_of
from stepfeed.readers.blocks import BLOCK_BYTES, Block
from stepfeed.tokenization.tokenizer import load_tokenizer, share_tokenizer

MOST_HELD_BYTES = 4 << 20  # the data that one task carries to its worker
WORTH_PROCESSES = 8 << 20  # for less, starting them takes longer than the work

_BLOCKS_TO_LOOK_AT = 16
_MOST_PENDING = 4096
_CARRYING_FOR_A_CLUSTER = 32


def split(
    key: str,
    name: str,
    blocks: Iterator[Block],
    settings: IndexSettings,
    shard_bytes: int,
    stamp: Stamp | None = None,
) -> Iterator[Task]:
    """Cut one long input into tasks, which all get the shape of its first records."""
    first, shape = [], None
    for block in islice(blocks, _BLOCKS_TO_LOOK_AT):
        first.append(block)
        if batch := next((batch for batch in block.read() if batch.places), None):
            shape = shape_of(name, batch, settings)
            break

    def task(run: list[Block]) -> Task:
        source = Input(name, partial(iter, run), shape, stamp)
        return Task(digest(key, BLOCK_BYTES, done, len(run)), [source], size, held)

    run: list[Block] = []
    done = size = held = 0
    for block in chain(first, blocks):
        run.append(block)
        size, held = size + block.size, held + block.held
        if size >= shard_bytes or held >= max(MOST_HELD_BYTES, shard_bytes // 16):
            yield task(run)
            run, done, size, held = [], done + len(run), 0, 0
    if run or not done:
        yield task(run)


def build(
    tasks: Iterable[Task],
    size: int | None,
    catalog: Catalog,
    settings: IndexSettings,
    executor: Executor | None,
) -> Iterator[Entry]:
    """Yield the shard of each task in turn. `size` is the sum of theirs, if it is known."""
    if not catalog.writable:
        raise StoreError(
            f"source {settings.source!r} has no intact index in {str(catalog.cache)!r}, which "
            "cannot be written: set `cache` to a folder that can, or run `stepfeed index` there"
        )
    with ExitStack() as stack:
        advance = stack.enter_context(progress_bar(f"indexing {settings.source!r}", size))
        for folder in (catalog.scratch, catalog.cache / "shards"):
            folder.mkdir(parents=True, exist_ok=True)
        if settings.tokenizer is not None:
            tokenizer = load_tokenizer(settings.tokenizer, catalog.cache)
            settings = replace(settings, tokenizer=share_tokenizer(tokenizer, catalog.cache))
        pending: deque[tuple[Future[Entry], int, int]] = deque()
        stack.callback(lambda: [future.cancel() for future, *_ in pending])

        def finish_oldest() -> Entry:
            future, size, _ = pending.popleft()
            catalog.adopt(entry := future.result())
            advance(size)
            return entry

        def is_crowded() -> bool:
            carrying = sum(held > 0 for *_, held in pending) if pending[-1][2] else 0
            return len(pending) > _MOST_PENDING or carrying > most_carrying

        cores = usable_cores()
        most_carrying = 2 * cores if executor is None else _CARRYING_FOR_A_CLUSTER
        work = 0
        for task in tasks:
            work += max(task.size, task.held)
            if executor is None and max(size or 0, work) > WORTH_PROCESSES and cores > 1:
                executor = stack.enter_context(ProcessPool(cores))
            future: Future[Entry] = Future()
            if found := catalog.check(task.key):
                future.set_result(found[0])
            elif executor is None:
                future.set_result(run_task(task, settings, catalog.scratch))
            else:
                future = executor.submit(run_task, task, settings, catalog.scratch)
            pending.append((future, task.size, task.held))
            while pending and (pending[0][0].done() or is_crowded()):
                yield finish_oldest()
        while pending:
            yield finish_oldest()
