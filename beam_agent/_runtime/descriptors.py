"""How many files and sockets this process may have open."""

import os

_MOST = 40_000
"""Where there is no limit, or a huge one, a host runs out of local ports first."""


def descriptor_limit() -> int:
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if 0 < limit < _MOST else _MOST
