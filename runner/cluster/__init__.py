"""The library's entry points: `AsyncCluster`, and its blocking form `Cluster`."""
