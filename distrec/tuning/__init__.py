"""Sweeps and comparisons on Ray Tune."""
