"""Races graphkiln against its peers. `make bench` runs everything; docs/performance.md has the method."""
