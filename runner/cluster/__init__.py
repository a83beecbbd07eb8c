"""Nodes, where they come from, and the `Cluster` that holds them."""
