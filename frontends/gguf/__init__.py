"""GGUF files of language models."""

from graphkiln.base.versions import require_version

require_version("gguf")  # file.py overrides private methods of its reader.
