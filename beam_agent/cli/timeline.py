"""Events as a live timeline in the terminal."""

from collections import defaultdict
from typing import Any

from rich.console import Console
from rich.text import Text

_LINES = {
    "run.start": ("run", "started as {agent}", "bold"),
    "model.stop": ("model", "turn {iteration}: {finish_reason}", "cyan"),
    "tool.stop": ("tool", "{tool}", "blue"),
    "context.compressed": ("compressed", "{before_count} messages to {after_count}", "magenta"),
    "guardrail.rejected": ("guardrail", "{guardrail}: {observed} of {limit}", "yellow"),
    "policy.retried": ("retry", "after attempt {attempt}", "yellow"),
    "verification.stop": ("verification", "{verification_status}", "green"),
    "run.stop": ("run", "{execution_status}", "bold green"),
    "handler.failure": ("handler", "{handler_id} raised {exception_type}: detached", "yellow"),
}


class Timeline:
    """A handler that prints a line for each event worth one, and counts them all."""

    def __init__(self, console: Console) -> None:
        self.events = 0
        self._console = console
        self._origin = 0

    def __call__(self, event: str, measurements: dict[str, int], metadata: dict[str, Any]) -> None:
        self.events += 1
        name = event.partition(".")[2]
        if name == "run.start":
            self._origin = measurements["monotonic_time"]
        if name not in _LINES:
            return
        label, template, style = _LINES[name]
        detail = template.format_map(defaultdict(lambda: "-", measurements | metadata))
        if "error_type" in metadata:
            detail, style = f"{detail} ({metadata['error_type']})", "red"
        notes = [f"{measurements['duration'] / 1e6:.2f} ms"] if "duration" in measurements else []
        if "input_tokens" in measurements and "output_tokens" in measurements:
            notes.append("{input_tokens} tokens in, {output_tokens} out".format(**measurements))
        at = f"{(measurements['monotonic_time'] - self._origin) / 1e6:9.1f} ms  "
        line = (at, "dim"), (f"{label:<13}", style), detail, (f"  {', '.join(notes)}", "dim")
        self._console.print(Text.assemble(*line), soft_wrap=True)
