"""A cluster's hardware, as a resource spec."""

from infra.model.errors import BadInput
from runner.cluster.base import AsyncBase, Base
from runner.concurrency import blocking
from runner.doctor import measure, probe
from runner.spec.resource_spec import ResourceSpec


class AsyncDescribing(AsyncBase):
    async def spec(self) -> ResourceSpec:
        """What is known without connecting to any node."""
        nodes = await self._client.select(None)
        return ResourceSpec.of(await probe.stated(self._client, nodes))

    async def probe(self) -> ResourceSpec:
        """The spec, after asking each node for its devices and their links."""
        specs, _ = await probe.probed(self._client, await self._client.select(None))
        return ResourceSpec.of(specs)

    async def measure(self, *, seconds: float = 0.5, rounds: int = 15) -> ResourceSpec:
        """The probed spec, with TCP measured for `seconds` each way between pairs of nodes.

        In each round every node has one partner, so 15 rounds cover every pair of 16 nodes.
        """
        if not 0 < seconds <= 600 or rounds < 1:
            raise BadInput("Measuring needs 1 or more rounds, of above 0 and up to 600 seconds.")
        specs, ready = await probe.probed(self._client, await self._client.select(None))
        nodes = {spec.host: node for spec, node in zip(specs, ready, strict=True)}
        results = await measure.measure(self._client, nodes, seconds, rounds)
        return ResourceSpec.of(specs, results)


class Describing(Base):
    @property
    def spec(self) -> ResourceSpec:
        return self._loop.run(AsyncDescribing.spec(self._inner))

    probe = blocking(AsyncDescribing.probe)
    measure = blocking(AsyncDescribing.measure)
