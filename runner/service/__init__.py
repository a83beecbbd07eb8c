"""The controller as a systemd service on a stack's gateway or head.

install     from the laptop: picks the machine, and sends it the `bundle`
install.sh  on the machine: Python, dependencies and the unit
serving     the service itself, `python -m runner.service`
"""
