"""The step that settles the claims of committed bundles."""

from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection
from apache_beam.transforms.core import Windowing
from apache_beam.transforms.window import GlobalWindows

from ..._runtime.bridge import run_sync
from ...storage import Store
from .calls import StoreCalls
from .launches import Build
from .settling import Claim, settle

_AT_ONCE = 500


def settle_claims(claims: PCollection[Any], store: Store, build: Build) -> None:
    """Claims are in the global window, where the user's trigger and lateness don't reach them."""
    claims.element_type, claims._windowing = bytes, Windowing(GlobalWindows())
    # Fused with the step that emits them, this would get the claims of bundles that never commit.
    committed = claims | beam.Reshuffle()
    _ = committed | "Settle" >> beam.ParDo(_SettleDoFn(store, build))


class _SettleDoFn(beam.DoFn):
    def __init__(self, store: Store, build: Build) -> None:
        self._store, self._build = store, build

    def start_bundle(self) -> None:
        self._latest: dict[str, Claim] = {}

    def process(self, element: bytes) -> None:
        claim = Claim.from_bytes(element)
        self._latest[claim.chain] = max(claim, self._latest.get(claim.chain, claim))
        if len(self._latest) >= _AT_ONCE:
            self.finish_bundle()

    def finish_bundle(self) -> None:
        if claims := list(self._latest.values()):
            run_sync(partial(self._settle, claims))
        self._latest.clear()

    async def _settle(self, claims: list[Claim]) -> None:
        calls = StoreCalls(self._store)
        for claim in claims:
            calls.start(settle(self._store, claim, self._build))
        await calls.finish()
