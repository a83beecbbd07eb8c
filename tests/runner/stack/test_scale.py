from runner.domain.node import Node
from runner.stack.scale import leaving_order


def test_the_outdated_leave_first_then_the_dearer_then_the_newest():
    nodes = [
        Node("chief", "gpu", "", spot=True),
        Node("outdated", "gpu", "", spot=True, outdated=True),
        Node("dear", "gpu", ""),
        Node("newest", "gpu", "", spot=True),
    ]
    assert [node.name for node in leaving_order(nodes)] == ["outdated", "dear", "newest", "chief"]
