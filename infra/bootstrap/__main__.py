"""Pulumi's entry point for this repository's own bootstrap."""

from infra.bootstrap.program import run

run()
