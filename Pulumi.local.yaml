# Two nodes on this machine, each an OpenSSH server on loopback. Free, and needs no account.
config:
  muster:backend: local
  muster:pools:
    cpu:
      nodes: 2
