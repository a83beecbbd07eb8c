"""A job's outputs: sending them in rounds, choosing what is whole, and restoring it."""
