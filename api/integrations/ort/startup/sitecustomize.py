"""Python imports this as it starts, in the application and in every Python that it runs. Some may lack graphkiln."""

import os
import sys
from importlib.machinery import PathFinder


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib is slow to import)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if PathFinder.find_spec("sitecustomize"):  # The installation's own, which this one hides.
        del sys.modules["sitecustomize"]
        __import__("sitecustomize")
    try:
        from graphkiln.integrations.ort.hook import install_inherited
    except ImportError:
        return
    install_inherited()


if __name__ == "sitecustomize":
    _start()
