"""The controller as a systemd service on a stack's gateway or head.

`install` sends Muster's code there and runs `install.sh`, whose unit starts the `server`.
"""
