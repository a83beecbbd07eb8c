"""Hosts with their own network, disk, hostname and processes, made of Linux namespaces."""
