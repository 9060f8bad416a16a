from tests.models.conftest import format, stream  # noqa: F401
from tests.support.stores import relay, sqlite_url, store, store_url  # noqa: F401
