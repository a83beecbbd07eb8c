"""The job queue: a pure decision, and the loop that applies it."""
