"""Working memory on its way back into a key's state, within its cap."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from ..._text import describe
from ..._threads import invoke
from .config import AgentConfig
from .state import size_of

SOFT_CAP = 0.75

Packed = dict[str, bytes]
Shrink = Callable[[Packed, Mapping[str, bytes], int], Packed]
"""A built-in compactor: of the memory, the memory before this activation, and the room for it."""


def unpack(packed: Mapping[str, bytes]) -> dict[str, Any]:
    return {name: pickle.loads(value) for name, value in packed.items()}


def pickled(what: str, value: object, known: bytes | None = None) -> bytes:
    """Some values pickle and then don't load, as many exceptions do. `known` bytes have loaded."""
    try:
        if (stored := pickle.dumps(value, protocol=5)) != known:
            pickle.loads(stored)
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


def drop_oldest(packed: Packed, before: Mapping[str, bytes], room: int) -> Packed:
    """Forget the entries that changed longest ago, but none that this activation wrote."""
    kept, size = dict(packed), size_of(packed)
    for name, value in packed.items():
        if size <= room or before.get(name) != value:
            break
        size -= size_of({name: kept.pop(name)})
    return kept


async def fit(
    packed: Packed, before: Mapping[str, bytes], reserved: int, shrink: Shrink, config: AgentConfig
) -> tuple[Packed, bool]:
    """Compact memory that is over the soft cap, and say if it was. Raise if it is over the cap."""
    room = int(config.max_memory_bytes * SOFT_CAP) - reserved
    over = size_of(packed) > room
    if over and callable(config.compactor):
        packed = pack(await invoke(config.compactor, unpack(packed)), before)
    elif over and config.compactor:
        packed = shrink(packed, before, room)
    if (size := size_of(packed) + reserved) > config.max_memory_bytes:
        raise ValueError(
            f"working memory is {size} bytes, and max_memory_bytes is {config.max_memory_bytes}"
        )
    return packed, over
