"""Runs Programs, and keeps them between processes. It generates no code."""
