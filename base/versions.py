"""The libraries whose private API we use, and the versions that are known to have it."""

import re
from functools import cache
from importlib import metadata

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log

# The first that works, and the first that is untried. pyproject.toml says the same, but pip does not hold an
# environment to that once it is installed.
RANGES = {
    "gguf": ("0.19", "0.20"),
    "numba": ("0.68", "0.69"),
    "torch": ("2.13", "2.15"),
    "triton": ("3.6", "3.10"),
}


class OldLibraryError(GraphkilnError):
    """A library is older than any that we work with."""


@cache
def require_version(package: str) -> None:
    """An older one is refused. A newer one may well work, so it gets a warning."""
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:  # It is missing, or packaged under another name. Importing it will tell.
        return
    first, untried = RANGES[package]
    advice = f"run `pip install '{package}>={first},<{untried}'`"
    if _release(found) < _release(first):
        raise OldLibraryError(f"graphkiln needs {package} {first} or later, but {found} is installed; {advice}")
    if _release(found) >= _release(untried):
        log.warning("%s %s is newer than any that graphkiln was tested with; if it fails, %s", package, found, advice)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
