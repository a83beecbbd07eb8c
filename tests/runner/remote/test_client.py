"""How long a node that does not answer is taken to be booting."""

import asyncio
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest

from infra.model.errors import ClusterError
from runner.domain.errors import NodeNotReady
from runner.domain.node import Node
from runner.progress import Progress
from runner.remote.client import ClusterClient


@pytest.mark.parametrize(
    ("instance_type", "minutes", "is_awaited"),
    [
        ("g6.8xlarge", 9, True),
        ("g6.8xlarge", 11, False),
        ("g4dn.metal", 25, True),
        ("c7i.metal-24xl", 25, True),
        ("g4dn.metal", 31, False),
    ],
)
def test_bare_metal_has_longer_to_answer(monkeypatch, instance_type, minutes, is_awaited):
    monkeypatch.setattr(asyncio, "sleep", mock.AsyncMock())
    launched = datetime.now(UTC) - timedelta(minutes=minutes)
    node = Node("gpu-1", "gpu", "", instance_type=instance_type, launched=launched)
    client = ClusterClient(mock.Mock(why_unreachable=mock.AsyncMock(return_value="")), Progress())
    reaching = client.reach(node, mock.AsyncMock(side_effect=[NodeNotReady("no key yet"), "in"]))
    if is_awaited:
        assert asyncio.run(reaching) == "in"
    else:
        with pytest.raises(ClusterError, match="Cannot reach gpu-1: no key yet"):
            asyncio.run(reaching)
