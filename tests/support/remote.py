"""A `Server` in a process of its own, so that it takes none of the caller's CPU time or memory."""

import multiprocessing
from contextlib import contextmanager

from .server import Server


def _serve(entry, pipe):
    with Server(entry, remember=False) as server:
        pipe.send(server.root)
        pipe.recv()


@contextmanager
def server_process(entry):
    """Yield the root URL of a server that answers with `entry`, which must pickle."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=_serve, args=(entry, there), daemon=True)
    process.start()
    try:
        yield here.recv()
    finally:
        here.send("stop")
        process.join()
