"""Runs a plan's CPU steps, in native code."""
