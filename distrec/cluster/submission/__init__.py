"""Sending a job to a running Ray cluster or to Kubernetes, and following it."""
