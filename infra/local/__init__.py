"""The `local` backend: each node is an OpenSSH server on loopback, with a home of its own."""
