"""Pickles of a `Predictor` from release 0.2 name this module."""

from graphkiln.integrations.ray import Predictor

__all__ = ["Predictor"]
