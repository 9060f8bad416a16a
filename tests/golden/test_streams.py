"""An update of a running job goes on with the state and the timers that it finds."""

import apache_beam as beam
import pytest

from beam_agent.beam import Approval
from tests.beam.support import streaming
from tests.beam.test_longterm import stored, tally

from . import savepoints, streams


@pytest.fixture(params=["version_1", "version_2"])
def version(request):
    return request.param


@pytest.fixture(params=["flink", "dataflow", "prism"])
def runner(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["global", "windowed"])
def updated(version, runner, sqlite_url, request):
    return streams.read(version, runner, sqlite_url, request.param)


def test_left_alone_its_timers_fire_on_time(updated):
    job, _ = updated
    assert job.wait(3999).values("output") == []
    assert job.wait(1).values("output") == [("batching", [1])]
    assert job.wait(50_000).values("output")[1:] == [("escalated", [False])]
    assert [intent.key for intent in job.wait(5000).values("intents")] == ["waiting"]
    assert job.wait(60_000).values("output")[2:] == [("waiting", [False]), ("waiting", [1])]
    job.send(("idle", 2)).wait(120_000).send(("idle", 3), ("forgotten", 2)).wait(5000)
    assert sorted(job.values("output")[-2:]) == [("forgotten", [2]), ("idle", [1, 2, 3])]
    assert (job.drain().values("errors"), job.timers()) == ([], {})


def test_its_suspensions_are_answered(updated):
    job, intents = updated
    job.send(*((key, Approval(id, True)) for key, id in intents.items())).wait(200_000)
    assert sorted(job.values("output"), key=repr) == [
        ("batching", [1]),
        ("escalated", [True]),
        ("waiting", [1]),
        ("waiting", [True]),
    ]
    assert (job.values("errors"), job.output_watermark("output")) == ([], job.watermark)


def test_a_drain_loses_nothing(updated):
    job = updated[0].drain()
    assert sorted(job.values("output")) == [("batching", [1]), ("waiting", [1])]
    assert sorted(error.key for error in job.values("errors")) == ["escalated", "waiting"]
    assert job.timers() == {}


@pytest.mark.parametrize("timer_first", [True, False])
def test_a_rollback_to_its_windows_counts_a_waiting_event_once(version, sqlite_url, timer_first):
    windows = beam.WindowInto(beam.window.FixedWindows(1000))
    job, _ = streams.read(version, "flink", sqlite_url, windowed=True)
    savepoint = job.update(streaming(tally, windows, store=sqlite_url, max_wait_ms=5000)).snapshot()
    if timer_first:
        job.wait(4000, idle=True).restore(savepoint)
    else:
        job.send(("batching", 2)).wait(4000, idle=True).restore(savepoint)
        job.settle()
    job.send(("batching", 2)).wait(5000, idle=True).send(("batching", 1)).wait(5000, idle=True)
    assert stored(sqlite_url, "batching") == {"all": [1, 2, 1]}


@pytest.mark.parametrize("key", ["old", "new"])
@pytest.mark.parametrize("numbers", [[10, 100], [100, 10]])
@pytest.mark.parametrize("release", ["no_journal", "journal"])
def test_long_term_writes_made_since_its_savepoint_count_once(tmp_path, release, key, numbers):
    job = savepoints.read(release, str(tmp_path / "a.db"))
    for number in *numbers, 10, 1000:
        job.send((key, number))
    assert job.values("output")[-1] == (key, 1120 + (key == "old"))
