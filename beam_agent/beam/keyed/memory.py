"""Working memory on its way back into a key's state, within its cap."""

from collections.abc import Mapping
from typing import Any, Literal

from ..._runtime.threads import invoke
from ..._text import describe
from ..pickling import dumps, is_version1, loads
from .config import AgentConfig, Compactor
from .state import size_of

SOFT_CAP = 0.75
_ADVICE = '; to let its oldest entries go, pass compactor="oldest"'

Packed = dict[str, bytes]


def unpack(packed: Mapping[str, bytes]) -> dict[str, Any]:
    return {name: loads(value) for name, value in packed.items()}


def pickled(what: str, value: object, known: bytes | None = None) -> bytes:
    """Pickle `value` and check that it loads, which many exceptions don't.

    `known` is its earlier pickle, which needs no check.
    """
    try:
        if (stored := dumps(value)) != known:
            # An untouched entry keeps its bytes, or it would pass for one that has just changed.
            if known and is_version1(known) and dumps(loads(known)) == stored:
                return known
            loads(stored)
    except Exception as error:
        raise TypeError(f"{what} can't be pickled: {describe(error)}") from None
    return stored


def pack(memory: dict[str, Any], before: Mapping[str, bytes]) -> Packed:
    """Return the entries pickled, least recently changed first."""
    if not isinstance(memory, dict) or not all(isinstance(name, str) for name in memory):
        raise TypeError("working memory is a dict whose keys are strings")
    packed = {
        name: pickled(f"memory[{name!r}]", value, before.get(name))
        for name, value in memory.items()
    }
    return {name: value for name, value in before.items() if packed.get(name) == value} | packed


class Compaction:
    """Keeps memory within its cap. `before` is the memory as this activation found it."""

    auto: Literal["oldest"] | None = None
    """What "auto" means. A function may rely on its entries, so only its author can drop them."""

    async def fit(
        self, packed: Packed, before: Mapping[str, bytes], reserved: int, config: AgentConfig
    ) -> tuple[Packed, bool]:
        """Compact memory that is over the soft cap, and say if it was. Raise if over the cap."""
        room = int(config.max_memory_bytes * SOFT_CAP) - reserved
        over = size_of(packed) > room
        compactor = self.auto if config.compactor == "auto" else config.compactor
        if over and callable(compactor):
            packed = pack(await self.compact(compactor, unpack(packed)), before)
        elif over and compactor:
            packed = self.shrink(packed, before, room)
        if (size := size_of(packed) + reserved) > config.max_memory_bytes:
            raise ValueError(
                f"working memory is {size} bytes, and max_memory_bytes is {config.max_memory_bytes}"
                + ("" if compactor else _ADVICE)
            )
        return packed, over

    def shrink(self, packed: Packed, before: Mapping[str, bytes], room: int) -> Packed:
        """Forget the entries that changed longest ago, but none that this activation wrote."""
        kept, size = dict(packed), size_of(packed)
        for name, value in packed.items():
            if size <= room or before.get(name) != value:
                break
            size -= size_of({name: kept.pop(name)})
        return kept

    async def compact(self, compactor: Compactor, memory: dict[str, Any]) -> Any:
        """Compact memory with the user's function."""
        return await invoke(compactor, memory)
