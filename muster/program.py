"""The Pulumi programs that `muster init` points a repository at."""

from muster.components import Cluster


def run() -> None:
    """The cluster that the stack's `muster:` config describes."""
    Cluster("muster").export()


def bootstrap() -> None:
    """What GitHub's workflows need in AWS."""
    from infra.bootstrap import program

    program.run()
