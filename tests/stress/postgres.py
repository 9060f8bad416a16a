"""A PostgreSQL server of the campaign's own, which it can stop and freeze."""

import os
import pwd
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.checks import MARKER

SETTINGS = "listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"


def find_binaries():
    found = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in found), key=lambda p: float(p.parent.name), default=None)


@contextmanager
def own_server(binaries):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        server = Postgres(binaries, folder, log)
        try:
            server.start()
            yield server
        finally:
            server.stop(signal.SIGQUIT)


class Postgres:
    def __init__(self, binaries, folder, log):
        self._binaries, self._folder, self._log = binaries, folder, log
        self._options = {"cwd": folder, "stdout": log, "stderr": log}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            owner = pwd.getpwnam("postgres")
            os.chown(folder, owner.pw_uid, owner.pw_gid)
            self._options |= {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = str(probe.getsockname()[1])
        # The server asks for no password. This one is there to be looked for in errors and logs.
        self.url = f"postgresql://stress:{MARKER}@127.0.0.1:{self._port}/postgres"
        made = self._run("initdb", "-D", folder, "-U", "stress", "-A", "trust", "-E", "UTF8", "-N")
        assert made.wait() == 0, self._output()

    def start(self):
        settings = [f"--{setting}" for setting in SETTINGS]
        self._server = self._run("postgres", "-D", self._folder, "-p", self._port, *settings)
        deadline = time.monotonic() + 60
        while self._run("pg_isready", "-h", "127.0.0.1", "-p", self._port, "-U", "stress").wait():
            assert self._server.poll() is None and time.monotonic() < deadline, self._output()
            time.sleep(0.1)

    def stop(self, how):
        """SIGINT is a fast shutdown. SIGQUIT is as a crash, and loses commits that didn't sync."""
        self._server.send_signal(how)
        self._server.wait(60)

    @contextmanager
    def frozen(self):
        """Each backend is a process group of its own, so they are stopped one by one."""
        server = psutil.Process(self._server.pid)
        server.suspend()
        try:
            self._signal(server.children(), signal.SIGSTOP)
            yield
        finally:
            self._signal([*server.children(), server], signal.SIGCONT)

    def _signal(self, processes, number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _run(self, program, *arguments):
        return subprocess.Popen([self._binaries / program, *arguments], **self._options)

    def _output(self):
        self._log.seek(0)
        return self._log.read().decode()[-2000:]
