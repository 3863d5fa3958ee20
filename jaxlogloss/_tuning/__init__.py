"""Searches that are built on sweeps."""
