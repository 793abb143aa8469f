"""What an index is named by, and the store that a finished one becomes."""

from collections.abc import Sequence
from dataclasses import replace

from stepfeed._digest import digest
from stepfeed.errors import DataError
from stepfeed.indexing.catalog import Entry, shard_path
from stepfeed.indexing.settings import IndexSettings
from stepfeed.readers.blocks import where
from stepfeed.stores.protocol import Store
from stepfeed.stores.shards import Index, RecordShards, Shard, TokenShards
from stepfeed.tokenization.shapes import mixed_kinds
from stepfeed.tokenization.tokenizer import load_tokenizer


def resolved(settings: IndexSettings) -> IndexSettings:
    """Return the settings as indexing uses them. Samples with sizes of their own stay whole."""
    sizes, cache = settings.sizes, settings.cache.expanduser().absolute()
    columns = {*settings.columns, *([sizes] if isinstance(sizes, str) else [])}
    field = settings.field if sizes is None else None
    needs_tokenizer = field is not None and settings.tokenizer is not None
    return replace(
        settings,
        cache=cache,
        field=field if field is None or isinstance(field, str) else dict(field),
        tokenizer=load_tokenizer(settings.tokenizer, cache) if needs_tokenizer else None,
        sizes=None,
        columns=tuple(sorted(columns)),
        keep_text=settings.keep_text and field is not None,
    )


def settings_key(settings: IndexSettings) -> str:
    """Name all that decides what is in a shard, besides the data."""
    return digest(_meaning(settings), settings.columns, settings.keep_text)


def _meaning(settings: IndexSettings) -> str:
    tokenizer = settings.tokenizer and settings.tokenizer.fingerprint
    return digest(settings.field, tokenizer, settings.document)


def as_store(
    entries: Sequence[Entry], files: Sequence[str], data: str, settings: IndexSettings
) -> Store:
    """Return the store over some shards. `data` is a digest of what they were made from."""
    bad = sum(entry.bad for entry in entries)
    entries = [entry for entry in entries if entry.rows]
    if not entries:
        raise DataError(
            f"source {settings.source!r} has no records that can be used, in {where(files[0])} or "
            f"after it ({bad:,} skipped): set `bad_records` to error to see why"
        )
    has_tokens = entries[0].has_tokens
    if other := next((entry for entry in entries if entry.has_tokens != has_tokens), None):
        raise mixed_kinds(settings.source, where(files[other.first_file]))
    index = Index(
        shards=[Shard(shard_path(settings.cache, e.name), e.rows, e.first_file) for e in entries],
        files=[where(file) for file in files],
        fingerprint=digest(data, _meaning(settings), sum(entry.rows for entry in entries)),
        bad_records=bad,
        numbers=settings.columns,
        has_records=settings.keep_text or not has_tokens,
    )
    return TokenShards(index) if has_tokens else RecordShards(index)
