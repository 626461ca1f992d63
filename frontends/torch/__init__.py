"""PyTorch programs, traced down to ATen ops, as Graphs."""

from graphkiln.base.versions import require_version

require_version("torch")  # Before any of these files imports from its private modules.
