"""Runs plans on a GPU, through the Driver protocol."""
