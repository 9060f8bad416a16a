"""Fresh stores. A test module or conftest imports the fixtures that it uses, `store_url` too."""

import socket
import sqlite3
import subprocess
import sys
import textwrap
import threading
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from subprocess import PIPE

import psycopg
import pytest
from sqlalchemy import make_url, text

from beam_agent.storage import Store
from tests.support.checks import ROOT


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


@pytest.fixture
def pg(postgres_url):
    with postgres_schema(postgres_url) as url, closing_store(url):
        yield url


@contextmanager
def limited(url, connections):
    """Yield the URL for a role that the server allows only so many connections."""
    Store(url).write_sync(lambda connection: None)
    role = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT {connections}")
        try:
            admin.execute(f"GRANT pg_read_all_data, pg_write_all_data TO {role}")
            with closing_store(make_url(url).set(username=role).render_as_string(False)) as few:
                yield few
        finally:
            admin.execute(f"DROP ROLE {role}")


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


@contextmanager
def locked(url, table="beam_agent_sessions"):
    """Keep all writers from `table`, as another program's long transaction would."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(make_url(url).database, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield
    else:
        plain = make_url(url).difference_update_query(["timeout"])
        with psycopg.connect(plain.render_as_string(hide_password=False)) as other:
            other.execute(f"LOCK TABLE {table} IN EXCLUSIVE MODE")
            yield


def impatient(url):
    """Its tables are made first, since that may wait for another test's on the same server."""
    Store(url).write_sync(lambda connection: None)
    return make_url(url).update_query_dict({"timeout": "0.2"}).render_as_string(False)


def sql(url, statement):
    """Run one statement, and return its rows if it has any."""

    def work(connection):
        result = connection.execute(text(statement))
        return [tuple(row) for row in result] if result.returns_rows else None

    return Store(url).write_sync(work)


class Relay:
    """A loopback proxy in front of PostgreSQL, which can go away or freeze, and come back."""

    def __init__(self, url):
        self.direct_url, self._target = url, make_url(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._deaf = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self.up = True
        self.on_request = lambda data: None
        port = self._listener.getsockname()[1]
        self.url = self._target.set(host="127.0.0.1", port=port).render_as_string(False)
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, servers_side=True):
        """Without `servers_side`, the server hears nothing, as when a NAT forgets a connection."""
        self.up = False
        if not servers_side:
            for client in self._sockets[::2]:
                _hang_up(client)
            return
        while self._sockets:
            _hang_up(self._sockets.pop())

    def freeze(self):
        """Accept connections and bytes but pass nothing on, like a stopped server."""
        self._flowing.clear()

    def thaw(self):
        self._flowing.set()

    def swallow(self, replies_only=False):
        """Lose all that the open connections send from now on. New ones work."""
        self._deaf.update(self._sockets[1::2] if replies_only else self._sockets)

    def close(self):
        self.thaw()
        Store(self.url).close()
        self.cut()
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                if not self.up:
                    client.close()
                    continue
                server = socket.create_connection((self._target.host, self._target.port or 5432))
                self._sockets += client, server
                if not self.up:  # It was cut meanwhile, and nothing else would close these.
                    _hang_up(client)
                    _hang_up(server)
                for ends in (client, server, True), (server, client, False):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, requests):
        with suppress(OSError):
            while data := source.recv(65536):
                self._flowing.wait()
                if source not in self._deaf:
                    if requests:  # What it does to the relay holds from the reply on.
                        self.on_request(data)
                    sink.sendall(data)


def _hang_up(connection):
    with suppress(OSError), connection:
        connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(postgres_url):
    with postgres_schema(postgres_url) as url, closing(Relay(url)) as relay:
        yield relay


def start_python(code, *args):
    """Start a program with a pipe each way. Use the result as a context manager."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=ROOT)


def race(count, code, *args):
    """Run copies of a program, which leave `print(); input()` together. Return their output."""
    with ExitStack() as stack:
        racers = [stack.enter_context(start_python(code, *args, n)) for n in range(count)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            print(file=racer.stdin, flush=True)
        outputs = [racer.communicate(timeout=90)[0].strip() for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * count
    return outputs
