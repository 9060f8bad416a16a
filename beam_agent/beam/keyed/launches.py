"""Telling one launch of a job from another, and one build of its pipeline from another.

A launch id is drawn as a job starts, and comes with each element. It tells apart the launches of
one graph, such as a template, and is the default `job_id`. An update or a savepoint restores it
with the rest of the state, so a job that takes state over is the same launch, of a later build.
"""

from collections.abc import Callable, Iterator
from time import time_ns
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.options.pipeline_options import FlinkRunnerOptions, PortableOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner, SwitchingDirectRunner
from apache_beam.runners.portability.flink_runner import FlinkRunner
from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.portability.prism_runner import PrismRunner

from ...telemetry import unique_id

_SEPARATOR = "\0"
_KEEP_THEIR_WORKERS = BundleBasedDirectRunner, FnApiRunner, PrismRunner, SwitchingDirectRunner


class Launch(NamedTuple):
    job_id: str
    launch_id: str


class Build(NamedTuple):
    """When the pipeline was built, and the step's name, by which a runner finds its state.

    Only a job that `is_stream` can be updated or restored. One that `has_handover` may take over
    windows' state. A runner that `keeps_workers` never replaces one.
    """

    at_ms: int = 0
    step: str = ""
    is_stream: bool = False
    keeps_workers: bool = True
    may_be_flink: bool = False
    is_jar: bool = False
    has_handover: bool = False

    @staticmethod
    def of(source: Any, step: str, has_handover: bool) -> "Build":
        pipeline = source.pipeline
        return Build(
            at_ms=time_ns() // 1_000_000,
            step=step,
            is_stream=not source.is_bounded,
            keeps_workers=isinstance(pipeline.runner, _KEEP_THEIR_WORKERS),
            may_be_flink=_may_be_flink(pipeline),
            is_jar=_is_jar(pipeline),
            has_handover=has_handover,
        )

    @property
    def has_savepoints(self) -> bool:
        """Whether the job can be restored even after a drain."""
        return self.is_stream and self.may_be_flink


def may_be_prism(pipeline: beam.Pipeline) -> bool:
    """A bare `PortableRunner` doesn't say what is behind its job server."""
    return isinstance(pipeline.runner, PrismRunner) or type(pipeline.runner) is PortableRunner


def with_launch_id(source: Any, function: Callable[[Any, str], Iterator[Any]]) -> Any:
    """Return a step that calls `function(element, launch_id)`, for `source` or what follows it."""
    pipeline = source.pipeline
    # Prism runs a step with a side input only when the watermark moves, and it has no templates.
    if not source.is_bounded and isinstance(pipeline.runner, PrismRunner | SwitchingDirectRunner):
        return _DrawnOnSubmission(function)
    draw: Any = beam.Map(lambda _: unique_id())
    # Flink runs every step again if it restarts with no checkpoint, which is the same launch.
    # But only a step can draw an id for each launch of a jar.
    if _may_be_flink(pipeline) and not _is_jar(pipeline):
        draw = _DrawnOnSubmission(lambda _, launch_id: [launch_id])
    drawn = pipeline | "Launch" >> beam.Impulse() | "JobId" >> draw.with_output_types(str)
    return beam.FlatMap(function, beam.pvalue.AsSingleton(drawn))


def _may_be_flink(pipeline: beam.Pipeline) -> bool:
    return isinstance(pipeline.runner, FlinkRunner) or type(pipeline.runner) is PortableRunner


def _is_jar(pipeline: beam.Pipeline) -> bool:
    """Say whether the graph goes into a jar for Flink, which can be launched many times."""
    return _may_be_flink(pipeline) and bool(
        pipeline.options.view_as(PortableOptions).output_executable_path
        or pipeline.options.view_as(FlinkRunnerOptions).flink_submit_uber_jar
    )


def mark(admitted: Any, launch_id: str) -> Iterator[Any]:
    """Add the launch id to a `job_id` of the user's. An update can't change an element's type."""
    key, (job_id, *rest) = admitted
    yield key, (job_id + _SEPARATOR + launch_id, *rest)


def launch_of(marked: str) -> Launch:
    job_id, _, launch_id = marked.partition(_SEPARATOR)
    return Launch(job_id, launch_id)


class _DrawnOnSubmission(beam.ParDo):
    """Calls a function with an id that is drawn anew each time that the pipeline is submitted."""

    def __init__(self, function: Callable[..., Any]) -> None:
        dofn = beam.DoFn.from_callable(function)
        super().__init__(dofn, unique_id())  # type: ignore[no-untyped-call]

    def to_runner_api_parameter(self, *arguments: Any, **options: Any) -> Any:
        self.args = [unique_id()]
        return super().to_runner_api_parameter(*arguments, **options)
