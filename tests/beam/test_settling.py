"""Only an attempt that the runner commits can take long-term writes back."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import pytest
from apache_beam.transforms import trigger
from apache_beam.transforms.window import FixedWindows, TimestampedValue

from beam_agent.beam import AgentConfig, Complete, RunAgent, Suspend, ToolResult
from beam_agent.beam.faults import JobFault
from beam_agent.beam.keyed import settler
from beam_agent.beam.keyed.cell import Cell
from tests.support.stores import impatient

from .portable import START_MS, Job
from .support import Key, pipeline, run_keyed, stream, streaming
from .test_longterm import add_up, let_a_minute_pass, let_a_week_pass, stored, tally

_JOBS = []


async def obey(ctx):
    """Two attempts at one event can end differently, as when a model call fails in one."""
    match ctx.events[0]:
        case "fail":
            raise TimeoutError
        case "pass":
            return Complete()
    return await tally(ctx)


async def stamp(ctx):
    """No two attempts write the same."""
    ctx.longterm.save("all", [*await ctx.longterm.load("all", []), now := time.time_ns()])
    return Complete(now)


def release_the_job():
    """A tool is pickled, so it can reach the test's job only through this module."""
    _JOBS.pop().release()


def start(store, agent=tally, windows=None, **settings):
    job = Job("dataflow", streaming(agent, windows, store=store, **settings))
    return job, job.snapshot()


def send(job, *events):
    """Send each in a bundle of its own."""
    for event in events:
        job.send(("k", event))
    return job


def retried(store, first, second, **settings):
    """Return a job that has committed its `second` attempt, whose claims have yet to arrive."""
    job, before = start(store, obey, **settings)
    send(job, *first).restore(before)
    job.holds_shuffles = True
    return send(job, *second)


def another_job_adds(store, event=100):
    return Key(tally, AgentConfig(store=store)).send(event)


class TestAStaleWorker:
    @pytest.mark.parametrize("events", [[1], [2], [1, 2, 3], [3, 2, 1]])
    def test_that_begins_after_the_last_bundle_changes_nothing(self, store, events):
        job, before = start(store)
        with send(job, 1, 2, 3).stale_worker(before):
            send(job, *events)
        assert stored(store) == {"all": [1, 2, 3]}

    @pytest.mark.parametrize("stale_first", [False, True])
    @pytest.mark.parametrize("outcome", ["fail", "pass"])
    @pytest.mark.parametrize("earlier", [[], [1]])
    def test_writes_nothing_where_the_winner_did_not(self, store, earlier, outcome, stale_first):
        job, _ = start(store, obey)
        before = send(job, *earlier).snapshot()
        with send(job, *([] if stale_first else [outcome])).stale_worker(before):
            send(job, 2, 3)
        send(job, *([outcome] if stale_first else []))
        assert stored(store).get("all", []) == earlier

    @pytest.mark.parametrize("stale", [["pass", 2], ["pass", "pass", 2]])
    def test_nor_after_bundles_in_which_neither_wrote(self, store, stale):
        job, _ = start(store, obey)
        before = send(job, "pass").snapshot()
        with send(job, "pass", "fail", "fail").stale_worker(before):
            send(job, *stale)
        assert stored(store) == {}

    def test_nor_where_the_winner_wrote_for_only_one_of_two_windows(self, sqlite_url):
        job, before = start(sqlite_url, obey, beam.WindowInto(FixedWindows(10)))
        job.send(("k", "fail"), at_ms=START_MS + 10_000, settle=False)
        with send(job, 1).stale_worker(before):
            send(job, 1).send(("k", 2), at_ms=START_MS + 10_000)
        assert stored(sqlite_url) == {"all": [1]}

    def test_nor_where_the_winner_found_the_window_closed(self, sqlite_url):
        job, _ = start(sqlite_url, obey, beam.WindowInto(FixedWindows(10)))
        before = send(job, 1).snapshot()
        job.wait(20_000).send(("k", 2), at_ms=START_MS)
        with job.stale_worker(before):
            send(job, 2)
        assert [error.events for error in job.values("errors")] == [[2]]
        assert stored(sqlite_url) == {"all": [1]}

    def test_nor_where_the_winner_dropped_the_suspension(self, sqlite_url):
        async def ask(ctx):
            if ctx.events == ["ask"] and not ctx.resumed:
                ctx.act("check")
                return Suspend(timeout_ms=1000)
            return await tally(ctx)

        job, _ = start(sqlite_url, ask, on_timeout="drop")
        before = send(job, 1, "ask").snapshot()
        with job.wait(1000).stale_worker(before):
            job.wait(-1000, idle=True)
            send(job, ToolResult(job.values("intents")[0].intent_id))
            assert job.values("output")[-1] == ("k", ["ask"])
        assert stored(sqlite_url) == {"all": [1]}

    def test_nor_on_top_of_what_another_job_has_built(self, store):
        job, _ = start(store, obey)
        before = send(job, 0).snapshot()
        send(job, "fail", 1)
        another_job_adds(store)
        with job.stale_worker(before):
            send(job, 2, 1, 3)
        assert stored(store) == {"all": [0, 1, 100]}

    def test_that_writes_while_the_winner_reads_fails_the_winners_bundle(self, sqlite_url):
        async def read_twice(ctx):
            await ctx.longterm.load("sum")
            await ctx.run_tool("overtake")
            return Complete(await ctx.longterm.load("other"))

        def overtake():
            Key(add_up, AgentConfig(store=sqlite_url), "place").send(1, -5)

        Key(add_up, AgentConfig(store=sqlite_url), "place").send(1)
        config = AgentConfig(store=sqlite_url, tool_registry=[overtake])
        with pytest.raises(JobFault, match="another worker changed"):
            Key(read_twice, config, "place").send(0)


class TestABranchThatWaits:
    def test_is_seen_by_others_only_once_it_is_claimed(self, store):
        job = retried(store, [1, 10], [10, 1])
        assert stored(store) == {"all": [1, 10]}
        job.release()
        assert stored(store) == {"all": [10, 1]}

    def test_is_not_needed_by_a_retry_that_repeats_all_and_goes_on(self, store):
        job = retried(store, [1], [1, 10])
        assert (stored(store), job.values("errors")) == ({"all": [1, 10]}, [])

    @pytest.mark.parametrize("pause", [None, let_a_week_pass])
    @pytest.mark.parametrize("earlier", [["pass"], ["fail", "pass"], [0, "pass"]])
    def test_is_not_needed_where_nothing_was_retried(self, store, earlier, pause):
        job, _ = start(store, obey)
        job.holds_shuffles = True
        send(job, *earlier)
        if pause:
            pause(store)
        send(job, 1)
        assert stored(store)["all"][-1] == 1

    def test_can_be_claimed_in_the_middle_of_the_keys_next_bundle(self, store):
        job = retried(store, [1, 10], [10])

        async def slow(ctx):
            await ctx.longterm.load("other")
            await ctx.run_tool("release_the_job")
            return await tally(ctx)

        _JOBS.append(job)
        send(job.update(streaming(slow, store=store, tool_registry=[release_the_job])), 1)
        assert stored(store) == {"all": [10, 1]}

    def test_is_claimed_again_if_a_restore_has_lost_its_claim(self, sqlite_url):
        job = retried(sqlite_url, [1, 10], [10])
        job.stored["RunAgent/Reshuffle"].pending.pop()
        assert stored(sqlite_url) == {"all": [1, 10]}
        send(job, "pass").release()
        assert stored(sqlite_url) == {"all": [10]}

    def test_gives_a_rerun_its_own_events_and_not_those_it_replaced(self, store):
        retried(store, [1, 2], [3, 3], job_id="daily").release()
        send(start(store, job_id="daily")[0], 3, 1, 3, 3)
        assert stored(store) == {"all": [3, 3, 1, 3]}


class TestAnotherJob:
    def test_waits_for_the_claim_and_then_tries_again(self, store):
        job = retried(store, [1, 2], [2])
        with ThreadPoolExecutor() as pool:
            other = pool.submit(another_job_adds, store)
            time.sleep(0.5)
            assert not other.done()
            job.release()
            with pytest.raises(JobFault, match="another worker changed"):
                other.result()
        another_job_adds(store)
        send(job, 1)
        assert stored(store) == {"all": [2, 100, 1]}

    def test_waits_for_the_last_of_several_claims(self, sqlite_url):
        job = retried(sqlite_url, [1], [2, 3])
        held = job.stored["RunAgent/Reshuffle"].pending
        last = held.pop()
        job.release()
        with ThreadPoolExecutor() as pool:
            other = pool.submit(another_job_adds, sqlite_url)
            time.sleep(0.5)
            held.append(last)
            job.release()
            assert isinstance(other.exception(), JobFault)
        assert stored(sqlite_url) == {"all": [2, 3]}

    def test_waits_only_so_long_for_a_stale_workers(self, sqlite_url):
        job, before = start(sqlite_url)
        with send(job, 1, 2).stale_worker(before):
            send(job, 2)
        another_job_adds(impatient(sqlite_url))
        assert stored(sqlite_url) == {"all": [1, 2, 100]}

    def test_fails_its_bundle_if_the_branch_keeps_growing(self, sqlite_url):
        job = retried(sqlite_url, [1], [2])
        with ThreadPoolExecutor() as pool:
            other = pool.submit(another_job_adds, sqlite_url + "?timeout=0.5")
            while not other.done():
                send(job, "pass")
                time.sleep(0.05)
        assert "keep waiting for its step `Settle`" in str(other.exception())

    @pytest.mark.parametrize("claimed_first", [False, True])
    @pytest.mark.parametrize("second", [[3, 2, 1], [2], ["fail"]])
    def test_that_goes_ahead_leaves_the_first_attempt_standing(self, store, second, claimed_first):
        job = retried(store, [1, 2, 3], second)
        let_a_minute_pass(store)
        another_job_adds(store)
        job.holds_shuffles = not claimed_first
        send(job.settle(), *(event for event in (1, 2, 3, 2) if event not in second), 4).release()
        again = [] if 2 in second else [2]
        assert stored(store) == {"all": [1, 2, 3, 100, *again, 4]}

    def test_that_goes_ahead_of_a_new_events_write_fails_the_claim(self, store):
        job = retried(store, [1], [2, 1])
        let_a_minute_pass(store)
        another_job_adds(store)
        with pytest.raises(JobFault, match="while this job's writes were waiting"):
            job.release()
        assert stored(store) == {"all": [1, 100]}

    def test_that_goes_ahead_under_another_name_disturbs_nothing(self, store):
        job = retried(store, [1], [2, 1])
        let_a_minute_pass(store)
        Key(add_up, AgentConfig(store=store)).send(5)
        job.release()
        assert stored(store) == {"all": [2, 1], "sum": 5}


class TestOnBeamsRunners:
    @pytest.fixture
    def claims(self, monkeypatch):
        settled, settle = [], settler.settle

        async def noting(store, claim, build):
            settled.append(claim.owner)
            await settle(store, claim, build)

        monkeypatch.setattr(settler, "settle", noting)
        return settled

    @pytest.fixture
    def lose_a_worker(self, monkeypatch):
        def fail_once(cell):
            monkeypatch.setattr(Cell, "save", save)
            raise ConnectionError("the worker was lost after it had stored")

        save = Cell.save
        monkeypatch.setattr(Cell, "save", fail_once)

    @pytest.mark.parametrize("windowed", [False, True])
    def test_the_attempt_that_fn_api_runner_keeps_stands(self, sink, store_url, claims, windowed):
        built = pipeline("retried")
        events = built | beam.Create([("k", 1), ("k", 2)]) | beam.Map(_at_time_zero)
        events = events | beam.WindowInto(FixedWindows(10)) if windowed else events
        out = events | RunAgent(stamp, AgentConfig(store=store_url))
        _ = out.output | beam.Values() | beam.Reshuffle() | beam.Map(sink.add)
        built.run().wait_until_finish()
        assert claims
        assert stored(store_url) == {"all": sorted(set(sink.take()))}

    @pytest.mark.parametrize("bounded", [False, True])
    def test_so_does_a_retry_on_the_bundle_based_runner(
        self, sink, store_url, claims, lose_a_worker, bounded
    ):
        events = [("k", 1)]
        inputs = (
            events if bounded else stream().add_elements(events).advance_watermark_to_infinity()
        )
        out = run_keyed(sink, inputs, stamp, AgentConfig(store=store_url), "bundles")
        assert claims
        assert stored(store_url) == {"all": [out.output[-1][1]]}

    def test_a_late_events_claim_waits_for_no_trigger_or_watermark(
        self, sink, sqlite_url, claims, lose_a_worker
    ):
        windows = beam.WindowInto(
            FixedWindows(10),
            trigger=trigger.AfterCount(1000),
            accumulation_mode=trigger.AccumulationMode.DISCARDING,
            allowed_lateness=100,
        )
        events = stream().advance_watermark_to(50).add_elements([TimestampedValue(("k", 1), 5)])
        for _ in range(5):
            events = events.advance_processing_time(1)
        events = events.add_elements(
            [TimestampedValue(("reader", 0), 60)]
        ).advance_watermark_to_infinity()

        async def agent(ctx):
            if ctx.key == "k":
                return await stamp(ctx)
            sink.add(await asyncio.to_thread(stored, sqlite_url))
            return Complete()

        built = pipeline("stream")
        _ = built | events | windows | RunAgent(agent, AgentConfig(store=sqlite_url))
        built.run().wait_until_finish()
        assert (len(claims), sink.take()) == (1, [stored(sqlite_url)])

    def test_a_job_without_long_term_memory_has_no_such_step(self, sqlite_url):
        def labels(**settings):
            return {step.full_label for step in Job("flink", streaming(tally, **settings)).steps}

        assert labels(store=sqlite_url) - labels() == {"RunAgent/Reshuffle", "RunAgent/Settle"}


def _at_time_zero(event):
    return TimestampedValue(event, 0)
