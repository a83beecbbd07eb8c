"""The one-time AWS setup for stacks per branch: CI's role, state bucket, key and network."""
