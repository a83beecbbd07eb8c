"""The processes that run one attempt on a node: a supervisor, and the guardian above it."""
