"""Sending a job's log, status and outputs to the store, and restoring the outputs."""
