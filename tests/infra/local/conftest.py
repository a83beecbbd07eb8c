import pytest

from infra.local import lifecycle

from .nodes import Nodes


@pytest.fixture
def make_nodes(tmp_path):
    made = []

    def make(**options):
        made.append(Nodes.create(tmp_path, **options))
        return made[-1]

    yield make
    for nodes in made:
        lifecycle.destroy(nodes.directory)


@pytest.fixture
def nodes(make_nodes):
    return make_nodes()
