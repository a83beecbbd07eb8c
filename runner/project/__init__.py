"""Writes files into a user's repository: a new Pulumi project, or an imported stack config."""
