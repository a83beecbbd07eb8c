"""The code that runs on nodes. It is shipped over SSH: standard library only, Python 3.9.

    runner ─SSH─► agent ─► guardian ─► supervisor ─► launcher ─► rank shim ─► the user's command
                                           ▲
                                           └─ TLS ─ the supervisors on the job's other nodes

Imports within the package are relative, because on a node it is named `muster_node`.
"""
