"""Turns a graph into one that carries on from run to run: the options `state` and `stream`."""
