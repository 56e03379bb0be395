"""The prepared format, and how its lanes become batches."""
