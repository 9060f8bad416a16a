"""Frozen value types that are cheap to make, since a run makes several on every turn."""

import inspect
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import Any, TypeVar, dataclass_transform

_T = TypeVar("_T")

_INIT = """
def __init__(self, {names}):
    if type(self) is not frozen:
        return stock_init(self, {names})
    set_class(self, thawed)
    {stores}
    self.__class__ = frozen
"""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(cls: type[_T]) -> type[_T]:
    """Like `dataclass(frozen=True, slots=True)`, with an `__init__` two to four times as fast.

    The stock one goes through `object.__setattr__` for each field. This one makes the instance a
    member of a writable subclass until its fields are set and `__post_init__` has run.
    """
    frozen: Any = dataclass(frozen=True, slots=True)(cls)
    stock_init = frozen.__init__
    writable = {"__setattr__": object.__setattr__, "__delattr__": object.__delattr__}
    _, *names = inspect.signature(stock_init).parameters
    stores = [f"self.{name} = {name}" for name in names]
    if hasattr(frozen, "__post_init__"):
        stores.append("self.__post_init__()")
    scope = {
        "frozen": frozen,
        "thawed": type(frozen.__name__, (frozen,), {"__slots__": (), **writable}),
        "set_class": vars(object)["__class__"].__set__,
        "stock_init": stock_init,
    }
    exec(_INIT.format(names=", ".join(names), stores="; ".join(stores)), scope)
    frozen.__init__ = update_wrapper(scope["__init__"], stock_init)
    frozen.__init__.__defaults__ = stock_init.__defaults__
    return frozen  # type: ignore[no-any-return]
