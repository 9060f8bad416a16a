import pytest

from tests.models.conftest import format, stream  # noqa: F401
from tests.support.stores import (  # noqa: F401
    closing_store,
    pg,
    postgres_schema,
    relay,
    sqlite_url,
    store,
    store_url,
)


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
def kept(request, tmp_path):
    """A budget's `store`."""
    if request.param == "postgresql":
        with postgres_schema(request.getfixturevalue("postgres_url")) as url, closing_store(url):
            yield url
    elif request.param == "sqlite":
        with closing_store(f"sqlite:///{tmp_path}/store.db") as url:
            yield url
    else:
        yield None
