from tests.support.stores import pg, relay, sqlite_url, store, store_url  # noqa: F401
