import asyncio
import functools
import threading

import pytest

from beam_agent import telemetry
from beam_agent.testing import capture
from tests.support.checks import MARKER, python


def ignore(event, measurements, metadata):
    pass


def raising(error):
    def handler(event, measurements, metadata):
        raise error

    return handler


def test_handlers_get_the_event_in_attach_order():
    calls = []
    telemetry.attach("b", ("app", "hit"), lambda *args: calls.append(args))
    telemetry.attach("a", "app.hit", lambda e, m, d, config: calls.append(config), config=7)
    telemetry.execute("app.hit", {"count": 1})
    assert calls == [("app.hit", {"count": 1}, {}), 7]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["a.*"], ["a.b", "a.b.c"]),
        (["*"], ["a", "a.b", "a.b.c", "ab.c"]),
        (["a.b", "a.*", ["a", "b"]], ["a.b", "a.b.c"]),
        (["a"], ["a"]),
    ],
)
def test_patterns_match_by_segment_and_once(patterns, expected):
    with capture(*patterns) as seen:
        for name in ("a", "a.b", "a.b.c", "ab.c"):
            telemetry.execute(name, {})
    assert seen.names == expected


@pytest.mark.parametrize(
    "name", ["", "a..b", ".a", "a.", "a b", "a.*.b", "a*", "a\n", 7, None, (), ("a", 1)]
)
def test_a_malformed_name_is_refused_everywhere(name):
    with pytest.raises((ValueError, TypeError)):
        telemetry.attach("id", name, ignore)
    with pytest.raises((ValueError, TypeError)):
        telemetry.execute(name, {})


def test_a_wildcard_cannot_be_emitted():
    with pytest.raises(ValueError, match="no event name"):
        telemetry.execute("a.*", {})


def test_ids_are_unique_and_detach_says_what_it_did():
    first = telemetry.attach("id", "a", ignore)
    with pytest.raises(ValueError, match="already attached"):
        telemetry.attach("id", "b", ignore)
    assert (telemetry.detach("id"), telemetry.detach("id")) == (True, False)
    with telemetry.attach("id", "a", ignore):
        assert first.detach() is False
        assert telemetry.listening("a")
    assert not telemetry.listening("a")


def test_list_handlers_filters_by_segments():
    telemetry.attach_many("id", ["app.run.stop", "app.runner"], ignore, config=1)
    assert telemetry.list_handlers("app.run") == [("id", "app.run.stop", ignore, 1)]
    assert [row.event for row in telemetry.list_handlers()] == ["app.run.stop", "app.runner"]


async def coroutine(event, measurements, metadata): ...


class AsyncCallable:
    async def __call__(self, event, measurements, metadata): ...


@pytest.mark.parametrize(
    "function",
    [
        coroutine,
        functools.partial(coroutine),
        AsyncCallable(),
        lambda: 0,
        lambda a, b, c, d, e: 0,
        7,
    ],
)
def test_an_unusable_handler_is_refused_at_attach(function):
    with pytest.raises(TypeError):
        telemetry.attach("id", "a", function)


def test_nobody_sees_what_a_handler_does_to_its_dicts():
    measurements, metadata = {"n": 1}, {"k": "v"}
    telemetry.attach("vandal", "a", lambda e, m, d: (m.clear(), d.clear()))
    with capture() as seen:
        telemetry.execute("a", measurements, metadata)
    assert seen == [("a", {"n": 1}, {"k": "v"})] == [("a", measurements, metadata)]


@pytest.mark.parametrize(
    ("error", "kind"),
    [(KeyError(), "error"), (asyncio.CancelledError(), "exit"), (BaseException(), "throw")],
)
def test_a_raising_handler_is_detached_from_everything(error, kind):
    telemetry.attach_many("bad", ["a", "*"], raising(error))
    with capture() as seen:
        telemetry.execute("a", {})
        telemetry.execute("b", {})
    assert seen.names == ["telemetry.handler.failure", "a", "b"]
    assert seen[0].metadata == {
        "event_name": "a",
        "handler_id": "bad",
        "kind": kind,
        "exception_type": type(error).__name__,
    }


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_an_exit_passes_through(error):
    telemetry.attach("id", "a", raising(error))
    with pytest.raises(error):
        telemetry.execute("a", {})


def test_the_logged_traceback_leaves_out_what_the_emitter_was_handling(caplog):
    telemetry.attach("bad", "a", raising(KeyError("own")))
    try:
        raise ValueError(MARKER)
    except ValueError:
        telemetry.execute("a", {})
    assert "KeyError: 'own'" in caplog.text
    assert MARKER not in caplog.text


def test_a_handler_failing_in_many_threads_is_reported_once(seen):
    together = threading.Barrier(4)
    telemetry.attach("bad", "a", lambda e, m, d: (together.wait(5), 1 / 0))
    threads = [threading.Thread(target=telemetry.execute, args=("a", {})) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(seen.named("handler.failure")) == 1


def test_a_handler_may_attach_and_detach_during_dispatch():
    calls = []

    def swap(event, measurements, metadata):
        telemetry.detach("first")
        telemetry.attach("second", "a", lambda e, m, d: calls.append(m["n"]))

    telemetry.attach("first", "a", swap)
    for n in (1, 2):
        telemetry.execute("a", {"n": n})
    assert calls == [2]


def test_no_event_is_lost_while_other_threads_attach(seen):
    def churn(id):
        for _ in range(200):
            telemetry.attach(id, "*", ignore).detach()

    threads = [threading.Thread(target=churn, args=(id,)) for id in range(3)]
    [thread.start() for thread in threads]
    for _ in range(10_000):
        telemetry.execute("a", {})
    [thread.join() for thread in threads]
    assert len(seen) == 10_000
    assert len(telemetry.list_handlers()) == 1


def test_a_span_stops_with_its_starts_metadata_and_a_true_duration(seen):
    with telemetry.span("app.query", {"table": "t"}) as span:
        span.measurements.update(rows=3, duration=-1)
        span.metadata["cached"] = False
    start, stop = seen
    assert seen.names == ["app.query.start", "app.query.stop"]
    assert stop.metadata == {**start.metadata, "cached": False}
    elapsed = stop.measurements.pop("monotonic_time") - start.measurements["monotonic_time"]
    assert stop.measurements == {"rows": 3, "duration": elapsed}


@pytest.mark.parametrize(
    ("error", "kind"),
    [(ValueError, "error"), (asyncio.CancelledError, "exit"), (GeneratorExit, "throw")],
)
def test_a_span_reports_the_kind_of_an_escape_and_not_its_text(seen, error, kind):
    with pytest.raises(error), telemetry.span("app.query"):
        raise error(MARKER)
    assert seen.names == ["app.query.start", "app.query.exception"]
    assert seen[1].metadata["kind"] == kind
    assert MARKER not in repr(seen)


def test_ids_differ_across_a_fork():
    done = python("""
        import os
        from beam_agent import telemetry
        child = os.fork()
        os.write(1, f"{telemetry.unique_id()} ".encode())
        os.waitpid(child, 0) if child else os._exit(0)
    """)
    assert len(set(done.stdout.split())) == 2
