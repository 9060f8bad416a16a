import pytest

from tests.support.stores import sqlite_url, store, store_url  # noqa: F401

from .support import Sink


@pytest.fixture
def sink(tmp_path):
    return Sink(tmp_path / "sink")
