"""Launchers: pure functions from a job's nodes to what each node starts.

None of them sees the user's command. Each starts the rank shim (`runner/node/bin/rank.py`), which
runs it, so no launcher's quoting or substitution can touch it.
"""
