"""Reads the pickles of key state version 1, which hold our classes as they were in 0.1.0.

The tables say what that release wrote, so they never change.
"""

import pickle
from typing import Any, ClassVar

from .values import fill, is_value, value_class

# These were pickled as a list of their fields' values. All other dataclasses named their fields.
_FIELD_ORDERS = {
    "Checkpoint": """key goal_index iterations tool_calls elapsed_ns tokens cost output_retries
        succeeded repeats""",
    "Guardrails": """max_iterations max_tool_calls max_execution_time_ms timeout_grace_ms
        max_context_messages summary_char_limit max_tool_result_chars max_parallel_tools
        max_output_retries max_context_tokens max_total_tokens max_cost_usd max_repeats""",
    "Message": "role content tool_calls tool_call_id provider_data",
    "PendingCall": "id name arguments waits_for idempotency_key",
    "Prices": "input output cached cache_write cache_write_1h input_audio output_audio reasoning",
    "Rejected": "reason",
    "ToolCall": "id name arguments",
    "ToolSpec": "name description parameters",
    "Usage": """input_tokens output_tokens cached_tokens cache_write_tokens reasoning_tokens
        input_audio_tokens output_audio_tokens cost_nano_usd details partial""",
}
# These are read as the dicts that version 2 stores. `KeyState` named its fields.
_RECORDS = {
    "beam_agent.beam.keyed.conversation._Pause": "pending checkpoint goal",
    "beam_agent.beam.keyed.state.Event": "payload arrived_ms timestamp_us",
    "beam_agent.beam.keyed.state.KeyState": "",
    "beam_agent.beam.keyed.state.Suspension": """first_turn events snapshot awaited deadline_ms
        timeout_ms answers aliases escalations""",
}


class Unpickler(pickle._Unpickler):
    """The standard library's slower one, since only that lets us choose how fields are set."""

    def find_class(self, module: str, name: str) -> Any:
        if (path := f"{module}.{name}") not in _RECORDS:
            return value_class(module, name) or super().find_class(module, name)

        class Record:
            def __new__(cls, *values: object) -> Any:
                return dict(zip(_RECORDS[path].split(), values, strict=True))

        return Record

    def _set_fields(self: Any) -> None:
        blank = self.stack[-2]
        if type(blank) is dict:
            blank.update(self.stack.pop()[1])
        elif is_value(blank):
            fill(blank, _by_name(type(blank).__name__, self.stack.pop()))
        else:
            self.load_build()

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _set_fields}


def _by_name(name: str, state: Any) -> Any:
    if isinstance(state, list):
        return dict(zip(_FIELD_ORDERS[name].split(), state, strict=True))
    return state[1] if isinstance(state, tuple) else state  # With slots, it is `(None, fields)`.
