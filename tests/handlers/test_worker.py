import threading
import time

import pytest
from beam_agent.handlers.toolkit import Undeliverable, Worker
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_agent import drain
from tests.support.checks import python
from tests.support.otel import eventually


@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(1, 8), st.integers(0, 60), st.sets(st.integers(0, 60)))
def test_each_item_is_delivered_once_in_order_or_counted(capacity, batch_size, items, poison):
    got = []

    def sink(batch):
        if poison.intersection(batch) or len(batch) > batch_size:
            raise Undeliverable
        got.extend(batch)

    worker = Worker("test", sink, capacity=capacity, batch_size=batch_size)
    for item in range(items):
        worker.put(item)
    assert worker.close()
    assert got == sorted(set(got))
    assert len(got) + worker.dropped == items
    if not poison and items <= capacity:
        assert worker.dropped == 0


def test_a_batch_lingers_until_it_is_full_or_flushed():
    batches = []
    worker = Worker("test", batches.append, batch_size=3, linger_s=60)
    for item in range(4):
        worker.put(item)
    assert eventually(lambda: batches) == [[0, 1, 2]]
    assert worker.flush()
    assert batches == [[0, 1, 2], [3]]
    worker.close()
    assert not worker.put(4)


def test_a_failing_sink_gets_the_batch_again_and_is_logged_once(caplog):
    tries = []

    def sink(batch):
        tries.append(batch)
        if len(tries) < 3:
            raise SystemExit("down")

    worker = Worker("test", sink, retry_delays_s=(0, 0))
    worker.put("a")
    assert worker.close()
    assert (tries, worker.dropped) == ([["a"]] * 3, 0)
    assert caplog.messages == ["The test sink failed: SystemExit: down"]


def test_a_hanging_sink_blocks_neither_put_nor_close(caplog):
    entered, release = threading.Event(), threading.Event()
    worker = Worker("test", lambda batch: (entered.set(), release.wait()), capacity=5)
    worker.put("first")
    entered.wait()
    assert [worker.put(n) for n in range(8)] == [True] * 5 + [False] * 3
    started = time.monotonic()
    assert not worker.close(0.05)
    assert time.monotonic() - started < 4
    assert worker.dropped == 9
    assert "still busy, with 9 dropped" in caplog.text
    release.set()


def test_each_overflow_is_logged_with_what_it_cost(caplog):
    worker = Worker("test", lambda batch: None, capacity=2, linger_s=60)
    for items in 5, 3:
        for item in range(items):
            worker.put(item)
        worker.flush()
        eventually(lambda items=items: f"after dropping {items - 2}" in caplog.text)
    assert caplog.text.count("is full") == 2
    worker.close()


def test_exit_flushes_within_a_limit_and_a_fork_delivers_only_its_own():
    done = python("""
        import multiprocessing, os, threading, warnings
        from beam_agent.handlers.toolkit import _worker
        warnings.filterwarnings("ignore", ".*multi-threaded")
        _worker.FLUSH_SECONDS = 1
        stuck = _worker.Worker("stuck", lambda batch: threading.Event().wait())
        worker = _worker.Worker("test", lambda batch: print(*batch, flush=True), linger_s=60)
        worker.put("parent")
        child = multiprocessing.get_context("fork").Process(target=worker.put, args=("child",))
        child.start()
        child.join()
        stuck.put(1)
    """)
    assert (done.returncode, done.stdout) == (0, "child\nparent\n"), done.stderr
    assert "The stuck queue closed still busy" in done.stderr


async def test_drain_hurries_a_lingering_batch_and_closes_nothing():
    got = []
    worker = Worker("test", got.extend, linger_s=600)
    for item in range(2):
        worker.put(item)
        assert await drain(30) and got[-1] == item
    worker.close()


@pytest.mark.parametrize("delays", [[0], [0, 60]])
def test_a_flush_after_an_outage_does_not_wait_for_the_next_try(delays):
    tries = []

    def sink(batch):
        tries.append(batch)
        if len(tries) <= 2:
            raise ConnectionError

    worker = Worker("w", sink, retry_delays_s=delays, is_outage=lambda _: True)
    worker.put(1)
    eventually(lambda: len(tries) == 2)
    assert worker.flush() and worker.close()
    assert (tries, worker.dropped) == ([[1]] * 3, 0)


def test_an_is_outage_that_raises_costs_only_its_batch():
    got = []
    worker = Worker(
        "test",
        lambda batch: got.append(1 / batch[0]),
        batch_size=1,
        retry_delays_s=(0,),
        is_outage=lambda error: error.status >= 500,
    )
    assert worker.put(0) and worker.put(2) and worker.close()
    assert (got, worker.dropped) == ([0.5], 1)
