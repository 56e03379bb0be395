"""The models: single-device maths, one family to a file."""
