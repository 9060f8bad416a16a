"""Fresh stores. A test module or conftest imports the fixtures that it uses, `store_url` too."""

import uuid
from contextlib import contextmanager

import psycopg
import pytest
from sqlalchemy import make_url

from beam_agent.storage import Store


@contextmanager
def postgres_schema(server_url):
    """Yield the URL of an empty schema, which is much quicker to make than a database."""
    name = f"test_{uuid.uuid4().hex}"
    url = make_url(server_url).update_query_dict({"options": f"-csearch_path={name}"})
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE SCHEMA {name}")
        try:
            yield url.render_as_string(hide_password=False)
        finally:
            admin.execute(f"DROP SCHEMA {name} CASCADE")


@contextmanager
def closing_store(url):
    try:
        yield url
    finally:
        Store(url).close()
        Store(url, read_only=True).close()


@pytest.fixture
def sqlite_url(tmp_path):
    with closing_store(f"sqlite:///{tmp_path}/store.db") as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    """The URL of a store that nothing has opened yet, once for each database."""
    if request.param == "sqlite":
        with closing_store(f"sqlite:///{tmp_path}/store.db") as url:
            yield url
    else:
        with postgres_schema(request.getfixturevalue("postgres_url")) as url, closing_store(url):
            yield url


@pytest.fixture
def store(store_url):
    return Store(store_url)
