"""Scoring with trained weights, top-k over the catalogue, and metrics."""
