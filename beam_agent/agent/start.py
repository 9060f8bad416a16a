"""What a run has to fetch before its first step: credentials, instructions and remote tools."""

from .._runtime.threads import invoke
from ..guard.failures import Failure, Setting
from ..guard.scope import Scope
from ..guard.turn import start_routes
from ..tools.tool import Toolbox
from .calls import take_results
from .demands import check_models
from .state import RunState


async def start_up(state: RunState) -> None:
    agent = state.agent
    if state.answers:
        take_results(state)
    setting: Setting = "model"
    try:
        state.routes = await start_routes(state.scope, state.routes)
        if not state.started_early:
            setting = "instructions"
            if state.options.instructions is None and not callable(agent.instructions):
                state.transcript.instruct(agent._preamble)
            else:
                await _write_instructions(state, state.scope)
            setting = "tools"
            if agent._toolsets or state.delegations:
                await _reach_tools(state, state.scope)
        setting = "model"
        if agent._demands:
            check_models(state)
    except Exception as error:
        raise state.scope.stopped or Failure.to_start(error, setting) from None
    if state.options.on_start:
        state.scope.span.check_live()
        await state.options.on_start()


async def start_early(state: RunState, parent: Scope) -> None:
    """Fetch what a suspended sub-agent needs, while its answers could still be given again."""
    await start_routes(parent, state.routes)  # Done again under its own limits.
    await _write_instructions(state, parent)
    await _reach_tools(state, parent)
    state.started_early = True


async def _reach_tools(state: RunState, scope: Scope) -> None:
    if toolsets := state.agent._toolsets:
        listed = [tool for toolset in toolsets for tool in await toolset.list_tools()]
        state.tools = Toolbox([*state.tools.values(), *listed])
        state.agent._check_tool_names(state.tools)
        state.prepare_answers()
    for answer in state.answers.values():
        if answer.resumption and answer.resumption.prepared:
            await answer.resumption.prepared.start_early(scope)


async def _write_instructions(state: RunState, scope: Scope) -> None:
    own = state.options.instructions
    source = state.agent.instructions if own is None else own
    text: object = source
    if callable(source):
        with scope.callbacks.inside():
            text = await invoke(source, state.options.deps)
    if not isinstance(text, str | None):
        raise TypeError(f"the instructions function returned {type(text).__name__}, not text")
    scope.span.check_live()
    state.transcript.instruct(state.agent._preamble_of(text))
    if own is not None:
        state.own_instructions = text or ""
