"""`RunAgent`, as a pipeline's author sees it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import PCollection

from ..._runtime.threads import is_async
from ..._text import describe, one_line
from ...agent.agent import Agent
from ...agent.run import Run
from ...telemetry import unique_id
from ..metrics import Tally
from ..uploads import refuse_secrets
from ..values import to_data
from ..worker import AgentFactory, AgentSource, Once, Setup, is_thunk
from .activation import Behaviour
from .config import AgentConfig
from .context import ActivationFunction, Function
from .conversation import Conversation, Goal, join_events
from .dofn import HOLD, TAGS, KeyedDoFn
from .keys import key_to_text
from .memory import pickled
from .records import ActivationError, Answer, Reason


class Outputs(NamedTuple):
    """`(key, value)` pairs, `ToolIntent`s, `ActivationError`s and `TraceEvent`s."""

    output: PCollection[Any]
    intents: PCollection[Any]
    errors: PCollection[Any]
    traces: PCollection[Any]


class RunAgent(beam.PTransform[Any, Any]):
    """Activates `agent` on each key's events in turn. Input is `(key, event or answer)`.

    `agent` is an `Agent`, a factory of one, or `async def activation(ctx)`. For an `Agent`,
    `goal(events)` makes the goal. `setup` is called once in each worker process.
    """

    def __init__(
        self,
        agent: Agent | AgentFactory | ActivationFunction,
        config: AgentConfig | None = None,
        *,
        goal: Goal | None = None,
        setup: Setup | None = None,
    ) -> None:
        super().__init__()
        self._config = config = AgentConfig() if config is None else config
        if not isinstance(config, AgentConfig):
            raise TypeError(f"config must be an AgentConfig, not {type(config).__name__}")
        self._behaviour = _behaviour_of(agent, config, goal, setup)

    def expand(self, keyed: PCollection[Any]) -> Any:
        job_id = self._config.job_id or beam.pvalue.AsSingleton(
            # Drawn when the job runs, since one graph may be launched many times.
            keyed.pipeline | "Launch" >> beam.Impulse() | "JobId" >> beam.Map(lambda _: unique_id())
        )
        dofn = KeyedDoFn(self._behaviour, self._config, keyed.is_bounded)
        refuse_secrets(keyed.pipeline, dofn)
        admit = beam.FlatMap(_admit, job_id).with_output_types(tuple[str, tuple[str, bool, bytes]])
        admitted = keyed | "Admit" >> admit.with_outputs("errors", main="inputs")
        value_type = Run if isinstance(self._behaviour, Conversation) else Any
        activate = beam.ParDo(dofn).with_output_types(beam.typehints.KV[Any, value_type])
        out = admitted.inputs | "Activate" >> activate.with_outputs(*TAGS, HOLD, main="output")
        sources = {name: [out[name]] for name in Outputs._fields}
        sources["errors"].append(admitted.errors)
        if keyed.is_bounded:
            # The bundle-based runner holds no watermark for a timer, so a later grouping would
            # close before the end of input had flushed. A grouping of our own holds it that long.
            held = out[HOLD] | "Hold" >> beam.GroupByKey()
            for name, parts in sources.items():
                nothing = beam.FlatMap(lambda _: ()).with_output_types(parts[0].element_type)
                parts.append(held | f"Hold {name}" >> nothing)
        return Outputs(*(parts | name >> beam.Flatten() for name, parts in sources.items()))


def _behaviour_of(
    agent: Any, config: AgentConfig, goal: Goal | None, setup: Setup | None
) -> Behaviour:
    if callable(agent) and is_async(agent):
        if goal is not None:
            raise ValueError("goal= is for an Agent; a function reads ctx.events")
        return Function(agent, config, Once("setup", setup))
    if config.model or config.policies or config.tool_registry:
        raise ValueError("an Agent brings its own model, policies and tools")
    if not isinstance(agent, Agent) and not is_thunk(agent):
        raise TypeError("RunAgent takes an Agent, its factory or `async def activation(ctx)`")
    return Conversation(AgentSource(agent, setup), goal or join_events)


def _admit(element: Any, job_id: str) -> Iterator[Any]:
    """Give each key one spelling, whatever its coder, and turn away what can't be kept."""
    try:
        if not isinstance(element, tuple | list) or len(element) != 2:
            raise TypeError("the input to RunAgent is (key, event) pairs")
        key, event = element
        is_answer = isinstance(event, Answer)
        payload = pickled("the event", to_data(event) if is_answer else event)
        admitted = key_to_text(key), (job_id, is_answer, payload)
    except TypeError as error:
        tally = Tally()
        tally.error(Reason.ACTIVATION_ERROR)
        tally.publish()
        record = ActivationError(None, Reason.ACTIVATION_ERROR, describe(error), [_safe(element)])
        yield beam.pvalue.TaggedOutput("errors", record)
    else:
        yield admitted


def _safe(element: Any) -> Any:
    try:
        pickled("the element", element)
    except TypeError:
        return one_line(repr(element))
    return element
