"""Pulumi stacks, reached only through the Pulumi CLI and their own files."""
