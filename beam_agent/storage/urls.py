"""A store's address, from the ways in which people write it."""

import math
import os

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

_DEFAULT_TIMEOUT_S = 10.0
_FORMS = "a file's path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE"


def parse(address: object) -> URL:
    """Return one URL for all spellings of a place. No error repeats `address`, a likely secret."""
    if isinstance(address, os.PathLike):
        return _sqlite(URL.create("sqlite", database=os.fsdecode(address)))
    if not isinstance(address, str):
        raise TypeError(f"a store is {_FORMS}, not {type(address).__name__}")
    text = address.strip()
    if "://" not in text:
        # Taken for a path, a mistyped URL would become a file with the password for its name.
        if text.lower().startswith(("sqlite:", "postgres:", "postgresql:", "file:")) or any(
            key in text for key in ("dbname=", "host=", "password=")
        ):
            raise ValueError(f"the store's URL is malformed: use {_FORMS}")
        return _sqlite(URL.create("sqlite", database=text))
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise ValueError(f"the store's URL is malformed: use {_FORMS}") from None
    timeout_of(url)
    backend = url.get_backend_name().lower()
    if backend == "sqlite":
        return _sqlite(url)
    if backend not in ("postgres", "postgresql"):
        raise ValueError(f"a store can't be {backend}: use {_FORMS}")
    if "@" in f"{url.host}{url.database}":
        raise ValueError("the store's URL is malformed: write '@' in a password as %40")
    return url.set(drivername="postgresql+psycopg")


def _sqlite(url: URL) -> URL:
    if url.host or url.username:
        raise ValueError("an SQLite URL has three slashes before a path, as in sqlite:///agent.db")
    if url.database in (None, "", ":memory:"):
        raise ValueError("an SQLite store needs a file's path; it can't be in memory")
    if unknown := set(url.query) - {"timeout"}:
        raise ValueError(f"an SQLite store's only option is timeout, not {min(unknown)!r}")
    # Absolute, so that it means the same file after a chdir and in another process.
    path = os.path.abspath(os.path.expanduser(url.database or ""))
    return URL.create("sqlite", database=path, query=url.query)


def timeout_of(url: URL) -> float:
    """Return the seconds to wait for a lock or a connection."""
    try:
        seconds = float(str(url.query.get("timeout", _DEFAULT_TIMEOUT_S)))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise ValueError("a store's timeout is a number of seconds, above 0 and at most a day")
    return seconds


def shown(url: URL) -> str:
    """Name the store without its secrets, which the query may hold too."""
    if url.drivername == "sqlite":
        return str(url.database)
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)
