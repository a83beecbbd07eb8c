import asyncio
from types import SimpleNamespace

from runner.domain.node import Node
from runner.remote import drain


def test_a_node_is_not_timed_while_it_waits_its_turn():
    asking, most = set(), []

    async def agent(node):
        asking.add(node.name)
        await asyncio.sleep(0)
        most.append(len(asking))
        asking.remove(node.name)
        return SimpleNamespace(call=lambda *_, **__: asyncio.sleep(0, []))

    nodes = [Node(str(number), "gpu", "") for number in range(1000)]
    drained = asyncio.run(drain.drain(SimpleNamespace(agent=agent), nodes))
    assert (len(drained.idle), max(most)) == (1000, drain.ASKED_AT_ONCE)
