"""`RunAgent`, as a pipeline's author sees it."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from zlib import crc32

import apache_beam as beam
from apache_beam.pvalue import PCollection
from apache_beam.transforms.window import GlobalWindows

from ..._runtime.threads import is_async
from ..._text import describe, one_line
from ...agent.agent import Agent
from ...agent.run import Run
from ...events import Labels
from ...guard.budget import Budgets
from ...guard.limits import Guardrails
from ...models.protocol import Model
from ..options import ElementOptions, PerElement
from ..pickling import dumps
from ..uploads import refuse_secrets
from ..values import to_data
from ..worker import AgentFactory, AgentSource, Once, Setup, is_thunk
from .activation import Behaviour
from .config import AgentConfig
from .context import ActivationFunction, Function
from .conversation import Conversation, Goal, join_events
from .dofn import HOLD, TAGS, KeyedDoFn
from .handover import HandoverDoFn
from .keys import REFUSED, key_to_text
from .launches import Build, mark, may_be_prism, with_launch_id
from .layout import Admitted, Hashed, Layout, Moved, Plain
from .memory import pickled
from .records import Answer
from .stateful import TIME, WINDOW, with_timers

_REFUSAL_KEYS = 64
_STEP_LABEL = "ParDo(KeyedDoFn)"


class Outputs(NamedTuple):
    """`(key, value)` pairs, `ToolIntent`s, `ActivationError`s and `TraceEvent`s."""

    output: PCollection[Any]
    intents: PCollection[Any]
    errors: PCollection[Any]
    traces: PCollection[Any]


class RunAgent(beam.PTransform[Any, Any]):
    """Activates `agent` on each key's events in turn. Input is `(key, event or answer)`.

    `agent` is an `Agent`, a factory of one, or `async def activation(ctx)`. For an `Agent`,
    `goal(events)` makes the goal. `setup` is called once in each worker process. Each of the other
    options is a value, or a function of the `(key, event)` that begins an activation.

    The outputs are `output`, `intents`, `errors` and `traces`.
    """

    def __init__(
        self,
        agent: Agent | AgentFactory | ActivationFunction,
        config: AgentConfig | None = None,
        *,
        goal: Goal | None = None,
        setup: Setup | None = None,
        model: PerElement[Model | str] = None,
        instructions: PerElement[str] = None,
        guardrails: PerElement[Guardrails] = None,
        budget: PerElement[Budgets] = None,
        labels: PerElement[Labels] = None,
        deps: Any = None,
    ) -> None:
        super().__init__()
        self._config = config = AgentConfig() if config is None else config
        if not isinstance(config, AgentConfig):
            raise TypeError(f"config must be an AgentConfig, not {type(config).__name__}")
        options = ElementOptions(
            model=model,
            instructions=instructions,
            guardrails=guardrails,
            budget=budget,
            labels=labels,
            deps=deps,
        )
        self._behaviour = _behaviour_of(agent, config, goal, setup, options)

    def expand(self, keyed: PCollection[Any]) -> Any:
        layout = self._layout(keyed)
        has_handover = isinstance(layout, Hashed) and not (layout.shards or keyed.is_bounded)
        build = Build.of(keyed, layout.name, has_handover)
        dofn = with_timers(KeyedDoFn, _timer_suffix(keyed))(
            self._behaviour, self._config, keyed.is_bounded, layout, build
        )
        refuse_secrets(keyed.pipeline, dofn)
        inputs = self._admitted(keyed)
        if isinstance(layout, Hashed) and not has_handover:
            inputs |= "Shard" >> _Rewindow(_ShardDoFn(layout), layout.windowing(), Moved)
        elif isinstance(layout, Hashed):
            handover = _stateful(with_timers(HandoverDoFn, "")(layout), layout.windowing(), Moved)
            inputs = (inputs | Plain.name >> handover).output
        value_type = Run if isinstance(self._behaviour, Conversation) else Any
        output_type = beam.typehints.KV[Any, value_type]
        out = inputs | layout.name >> _stateful(dofn, keyed.windowing, output_type, *TAGS, HOLD)
        outputs = [out[name] for name in Outputs._fields]
        # In a stream nothing follows, since Prism runs a later stage only when the watermark moves.
        return Outputs(*(_held(outputs, out[HOLD]) if keyed.is_bounded else outputs))

    @property
    def _has_longterm(self) -> bool:
        return self._behaviour.has_longterm and self._config.store is not None

    def _admitted(self, keyed: PCollection[Any]) -> Any:
        job_id = self._config.job_id
        admit = beam.FlatMap(_admit, job_id) if job_id else with_launch_id(keyed, _admit)
        admit = admit.with_output_types(Admitted).with_outputs(main="inputs")
        inputs = (keyed | "Admit" >> admit).inputs
        if job_id and self._has_longterm:  # A step of its own, so that no old one gains an input.
            inputs |= "Mark" >> with_launch_id(keyed, mark).with_output_types(Admitted)
        return inputs

    def _layout(self, keyed: PCollection[Any]) -> Layout:
        windows, config = keyed.windowing.windowfn, self._config
        if windows.is_merging():
            raise ValueError(
                f"RunAgent can't follow {type(windows).__name__}, since Beam can't merge windows "
                "that have state. Use the global window, with ttl_ms to forget idle keys"
            )
        lateness_ms = keyed.windowing.allowed_lateness.micros // 1000
        # Prism drops a window's state at its end, whatever lateness is allowed, and drops no input.
        takes_late_input = lateness_ms > 0 or may_be_prism(keyed.pipeline)
        outlives_window = self._has_longterm or (takes_late_input and not keyed.is_bounded)
        all_windows = outlives_window and not isinstance(windows, GlobalWindows)
        if not config.shards and not all_windows:
            return Plain()
        return Hashed(config.shards, all_windows, windows.get_window_coder(), lateness_ms)


class _Rewindow(beam.ParDo):
    """A `ParDo` whose DoFn gives its outputs their windows, which are those of `windowing`."""

    def __init__(self, dofn: beam.DoFn, windowing: Any, output_type: Any) -> None:
        super().__init__(dofn)  # type: ignore[no-untyped-call]
        self.with_output_types(output_type)  # type: ignore[no-untyped-call]
        self._output_windowing = windowing

    def get_windowing(self, inputs: Any) -> Any:
        return self._output_windowing


class _ShardDoFn(beam.DoFn):
    def __init__(self, layout: Hashed) -> None:
        self._layout = layout

    def process(self, element: Any, time: Any = TIME, window: Any = WINDOW) -> Iterator[Any]:
        yield self._layout.move(element, time, window)


def _timer_suffix(keyed: PCollection[Any]) -> str:
    """`FnApiRunner` loses timers if two steps that it has fused give theirs the same name.

    It runs no streams, whose timers have to keep their names from one update to the next.
    """
    earlier = sum(label.endswith(_STEP_LABEL) for label in keyed.pipeline.applied_labels)
    return str(earlier) if earlier and keyed.is_bounded else ""


def _stateful(dofn: beam.DoFn, windowing: Any, output_type: Any, *tags: str) -> Any:
    """An update finds a step's state by its whole name, which has to end as it always has."""
    step: Any = _Rewindow(dofn, windowing, output_type)
    step.label = _STEP_LABEL
    return step.with_outputs(*tags, main="output")


def _held(outputs: list[PCollection[Any]], markers: PCollection[Any]) -> Iterator[Any]:
    """Keep a later grouping from closing before the end of bounded input has flushed.

    No timer holds the watermark for that, but a grouping of our own does.
    """
    held = markers | "Hold" >> beam.GroupByKey()
    for name, records in zip(Outputs._fields, outputs, strict=True):
        nothing = beam.FlatMap(lambda _: ()).with_output_types(records.element_type)
        yield [records, held | f"Hold {name}" >> nothing] | name >> beam.Flatten()


def _behaviour_of(
    agent: Any, config: AgentConfig, goal: Goal | None, setup: Setup | None, options: ElementOptions
) -> Behaviour:
    if callable(agent) and is_async(agent):
        if goal is not None:
            raise ValueError("goal= is for an Agent; a function reads ctx.events")
        return Function(agent, config, Once("setup", setup), options)
    if config.model or config.policies or config.tool_registry:
        raise ValueError("an Agent brings its own model, policies and tools")
    if not isinstance(agent, Agent) and not is_thunk(agent):
        raise TypeError("RunAgent takes an Agent, its factory or `async def activation(ctx)`")
    return Conversation(AgentSource(agent, setup), goal or join_events, options)


def _admit(element: Any, job_id: str) -> Iterator[Any]:
    """Give each key one spelling, whatever its coder, and mark what can't be kept as refused."""
    try:
        if not isinstance(element, tuple | list) or len(element) != 2:
            raise TypeError("the input to RunAgent is (key, event) pairs")
        key, event = element
        is_answer = isinstance(event, Answer)
        payload = pickled("the event", to_data(event) if is_answer else event)
        admitted = key_to_text(key), (job_id, is_answer, payload)
    except TypeError as error:
        payload = dumps((describe(error), _safe(element)))
        admitted = f"{REFUSED}{crc32(payload) % _REFUSAL_KEYS}", (job_id, False, payload)
    yield admitted


def _safe(element: Any) -> Any:
    try:
        pickled("the element", element)
    except TypeError:
        return one_line(repr(element))
    return element
