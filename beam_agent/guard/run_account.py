"""The account under a run's own limits, which the run finds again when it is resumed.

Work that a tool left going in a task may spend after the run's checkpoint was made. So a run that
is resumed in the same process goes on with the same account, and not with the checkpoint's figure.
"""

from collections import OrderedDict
from collections.abc import Hashable
from weakref import WeakValueDictionary

from .._runtime.forks import after_fork
from .accounts import Claim, MemoryAccount, Watch
from .amounts import Amount

_MOST_KEPT = 10_000

_suspended: "WeakValueDictionary[Hashable, RunAccount]" = WeakValueDictionary()
"""An account stays here for as long as anything could still charge it."""
_charged_since: "OrderedDict[Hashable, RunAccount]" = OrderedDict()
"""Keeps those alive that know more than their checkpoints, since some are never resumed."""
after_fork(_suspended.clear)


class RunAccount(MemoryAccount):
    _suspension: Hashable = None

    @staticmethod
    def of(suspension: Hashable, spent: Amount) -> "RunAccount":
        """Return the account that a suspended run has left here, or else a new one."""
        left = _suspended.get(suspension) if suspension else None
        return left or RunAccount(spent)

    def suspend(self, suspension: Hashable) -> None:
        self._suspension = suspension
        _suspended[suspension] = self

    def resumed(self) -> None:
        """A second resume of the same suspension doesn't pay for the first."""
        suspension, self._suspension = self._suspension, None
        _suspended.pop(suspension, None)
        _charged_since.pop(suspension, None)

    def settle(self, claim: Claim | None, amount: Amount, watch: Watch | None = None) -> None:
        super().settle(claim, amount, watch)
        if suspension := self._suspension:
            _charged_since[suspension] = self
            if len(_charged_since) > _MOST_KEPT:
                _charged_since.popitem(last=False)
