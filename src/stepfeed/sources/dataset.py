"""A store, with a default for everything that is optional."""

from collections.abc import Callable

from stepfeed.stores.protocol import Store
from stepfeed.stores.tokens import TokenStore


class Dataset:
    def __init__(self, store: Store, is_plain: bool) -> None:
        self.copy_tokens: Callable[..., None] | None = (
            getattr(store, "copy_tokens", None) if is_plain else None
        )
        self.knows_targets = hasattr(store, "targets")
        self.token_store = store if is_plain and isinstance(store, TokenStore) else None
