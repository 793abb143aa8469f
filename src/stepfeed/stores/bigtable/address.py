"""A table's URL, and the options that it carries."""

import os
import re
from urllib.parse import parse_qsl

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stepfeed.errors import SettingError, suggest
from stepfeed.stores.bigtable.emulator import HOST_VARIABLE

_URL = re.compile(r"bigtable://([\w.:-]+)/([\w-]+)/([\w.-]+)/?(?:\?(.*))?", re.ASCII)
_PLACE = ("project", "instance", "table", "emulator")


class Address(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    project: str
    instance: str
    table: str
    emulator: str | None  # as when it was opened, so that a trial never moves on to the real thing
    app_profile: str | None = None
    timeout: float = Field(default=60, gt=0)  # seconds for one request, its retries included
    grace: float = Field(default=5, ge=0)  # seconds that a writer may take over one game
    archive: bool = False  # nobody writes to the table any more, and neither do we

    def __str__(self) -> str:
        return f"bigtable://{self.project}/{self.instance}/{self.table}"


def parse_url(url: str) -> Address:
    """Read `bigtable://project/instance/table?option=value`.

    >>> address = parse_url("bigtable://go-team/selfplay/v17-nr?grace=30")
    >>> address.table, address.grace
    ('v17-nr', 30.0)
    """
    if not isinstance(url, str) or not (match := _URL.fullmatch(url)):
        raise SettingError(f"{url!r} names no table: write bigtable://project/instance/table")
    *path, query = match.groups()
    place = dict(zip(_PLACE, [*path, os.environ.get(HOST_VARIABLE)], strict=True))
    options = dict(parse_qsl(query or "", keep_blank_values=True))
    known = [name for name in Address.model_fields if name not in _PLACE]
    for name in options:
        if name not in known:
            raise SettingError(f"{url!r} has the unknown option {name!r}: {suggest(name, known)}")
    try:
        return Address.model_validate(place | options)
    except ValidationError as error:
        first = error.errors()[0]
        raise SettingError(f"{url!r}, option {first['loc'][0]}: {first['msg'].lower()}") from None
