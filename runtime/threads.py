"""How many threads to use."""

import os

from graphkiln.base.errors import GraphkilnError
from graphkiln.runtime.limits import usable_cores

MAX_THREADS = 1024


def resolve_threads(threads: int | None) -> int:
    """The argument, else `GRAPHKILN_THREADS`, else one for each core that this process may really use."""
    setting = os.environ.get("GRAPHKILN_THREADS", "").strip()
    if threads is None and not setting:
        return usable_cores()
    name, value = ("GRAPHKILN_THREADS", setting) if threads is None else ("threads", threads)
    if not str(value).isdecimal() or not 1 <= int(value) <= MAX_THREADS:
        raise GraphkilnError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {value!r}")
    return int(value)
