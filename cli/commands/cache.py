"""`graphkiln cache`."""

from contextlib import suppress
from enum import StrEnum
from typing import Annotated

from typer import Argument

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.terminal import format_bytes, print_json, print_table
from graphkiln.runtime.storage.cache import SECTIONS, Cache
from graphkiln.runtime.storage.eviction import remove


class Action(StrEnum):
    INFO = "info"
    CLEAR = "clear"


def cache(action: Annotated[Action, Argument()] = Action.INFO, as_json: options.Json = False) -> None:
    """Show what the compile cache holds, or clear it."""
    store = Cache()
    sections = {}
    for section in SECTIONS:
        sizes = []
        for entry in store.entries(section):
            try:
                with suppress(FileNotFoundError):  # Another process may be at work here.
                    sizes.append(entry.stat().st_size)
                    if action is Action.CLEAR:
                        remove(entry)
            except OSError as error:
                raise GraphkilnError(f"cannot {action} {entry}: {error.strerror}") from None
        sections[section] = {"entries": len(sizes), "bytes": sum(sizes)}
    if action is Action.CLEAR:
        with suppress(OSError):
            store.evictor.tally.unlink()
    cap = store.evictor.cap
    if as_json:
        facts = {"path": str(store.root), "cleared": action is Action.CLEAR, "max_bytes": cap, "trusted": store.trusted}
        print_json(facts | sections)
        return
    print(f"cleared {store.root}" if action is Action.CLEAR else store.root)
    print_table(
        ("section", ">entries", ">size"), ((n, s["entries"], format_bytes(s["bytes"])) for n, s in sections.items())
    )
    print(f"capped at {format_bytes(cap)}, which GRAPHKILN_CACHE_SIZE sets")
