"""One run for each element, many at a time."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic_ns
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import PCollection

from .._text import describe
from ..agent.agent import Agent
from ..agent.run import Run
from ..events import ErrorType
from ..guard.scope import Host, host
from .meter import measure, timed_steps
from .metrics import Tally
from .overlap import OverlappingDoFn
from .uploads import refuse_secrets, refuse_secrets_by_options
from .worker import AgentFactory, AgentSource, Setup

_T = beam.typehints.TypeVariable("T")


@beam.typehints.with_input_types(_T)
@beam.typehints.with_output_types(beam.typehints.KV[_T, Run])
class AgentDoFn(OverlappingDoFn):
    """Yields `(element, Run)` for every element, failed runs included, as each run ends.

    `goal(element)` returns the goal; without it, the elements are the goals. `setup`, and `agent`
    if it is a factory, are called once in each worker process.
    """

    def __init__(
        self,
        agent: Agent | AgentFactory,
        concurrency: int = 256,
        *,
        goal: Callable[[Any], str] | None = None,
        setup: Setup | None = None,
    ) -> None:
        super().__init__(concurrency)
        if goal is not None and not callable(goal):
            raise TypeError(f"goal must be a function of an element, not {type(goal).__name__}")
        self._source = AgentSource(agent, setup)
        self._goal = goal

    def get_type_hints(self) -> Any:
        # Beam asks for these as it applies a DoFn, and tells a DoFn of that in no other way.
        refuse_secrets_by_options(self)
        return super().get_type_hints()  # type: ignore[no-untyped-call]

    def setup(self) -> None:
        self._agent = self._source()

    def work(self, element: Any) -> Callable[[], Awaitable[tuple[Run, Tally]]]:
        try:
            goal = element if self._goal is None else self._goal(element)
            if not isinstance(goal, str):
                raise TypeError(f"a goal is a string, not {type(goal).__name__}; see `goal=`")
        except Exception as error:
            return partial(_unstarted, f"the element has no goal: {describe(error)}")
        return partial(_measured, self._agent, goal)

    def output(self, element: Any, result: tuple[Run, Tally]) -> tuple[Any, Run]:
        run, tally = result
        if not run.ok:
            tally.error(run.error_type or "suspended")
        tally.publish()
        return element, run


async def _measured(agent: Agent, goal: str) -> tuple[Run, Tally]:
    started = monotonic_ns()
    host.set(runs := Host())
    run = await agent.run(goal)
    steps = timed_steps(runs.scopes)
    return run, measure(steps, monotonic_ns() - started, run.iterations, run.trace, run.ok)


async def _unstarted(reason: str) -> tuple[Run, Tally]:
    run = Run("failed", error_type=ErrorType.STARTUP_FAILED, error=reason)
    return run, measure([], 0, 0, [], committed=False)


class Runs(NamedTuple):
    """Two collections of `(element, Run)`."""

    ok: PCollection[Any]
    dead_letters: PCollection[Any]


class RunGoals(beam.PTransform[Any, Any]):
    """`AgentDoFn`, with the same arguments, and with the runs that aren't ok set apart."""

    def __init__(self, agent: Agent | AgentFactory, concurrency: int = 256, **options: Any) -> None:
        super().__init__()
        self._dofn = AgentDoFn(agent, concurrency, **options)

    def expand(self, elements: PCollection[Any]) -> Any:
        """Return `Runs`. Beam would take that annotation for an element type, and warn."""
        refuse_secrets(elements.pipeline, self._dofn)
        # Filters and not tags, which the Dask runner merges into one output.
        pairs = elements | beam.ParDo(self._dofn)
        return Runs(
            pairs | "Ok" >> beam.Filter(lambda pair: pair[1].ok),
            pairs | "DeadLetters" >> beam.Filter(lambda pair: not pair[1].ok),
        )
