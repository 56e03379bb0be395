"""Embedding tables: their placement on workers, the exchange of rows, and sparse updates."""
