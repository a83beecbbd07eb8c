"""Plain data, and the interfaces that every layer above shares. It does no I/O of its own."""
