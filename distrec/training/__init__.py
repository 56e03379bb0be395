"""The training loop, which is the same on one worker and on many."""
