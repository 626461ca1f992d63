"""Pickles of a model name `restore` in this module."""

from graphkiln.model import restore

__all__ = ["restore"]
