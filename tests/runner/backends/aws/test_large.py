"""What a large cluster asks of an AWS that pages and throttles."""

import asyncio
import json
from unittest import mock

import pytest
from botocore.exceptions import ClientError

from infra.model.errors import BadInput, ClusterError
from runner import AsyncCluster
from runner.backends.aws import cleanup, instances
from runner.concurrency import gather_or_cancel
from runner.domain.results import Resource
from runner.domain.store import Damaged
from runner.progress import Progress
from runner.remote.agent import AgentClient
from runner.remote.client import ClusterClient
from tests.rig.cloud.large import LargeAccount


def logins(cloud):
    async def of_all(source):
        nodes = await source.nodes()
        found = await gather_or_cancel(map(source.login, nodes))
        return {node.instance_id: login.host_keys for node, login in zip(nodes, found, strict=True)}

    cloud.calls.clear()
    return asyncio.run(of_all(cloud.source()))


@pytest.fixture
def cloud():
    with LargeAccount(1100) as made:
        yield made


def test_members_and_their_switches_come_in_full_pages(cloud):
    nodes = asyncio.run(cloud.source().nodes())
    assert [node.instance_id for node in nodes] == sorted(cloud.instances)[1:]
    assert all(list(node.switches) == cloud.switches(node.instance_id) for node in nodes)
    assert cloud.calls == {
        "GetCallerIdentity": 1,
        "DescribeInstances": 3,
        "DescribeInstanceTopology": 11,
    }


def test_interfaces_are_not_parsed(cloud):
    reply = cloud.source().account.client("ec2").describe_instances(MaxResults=5)
    found = [each for reservation in reply["Reservations"] for each in reservation["Instances"]]
    assert [("Tags" in each, "NetworkInterfaces" in each) for each in found] == [(True, False)] * 5


def test_status_makes_no_call_per_node(cloud):
    status = asyncio.run(AsyncCluster(cloud.source()).status())
    assert (status.pools["gpu"].running, status.pools["gpu"].size) == (1100, 1100)
    paged = {name: count for name, count in cloud.calls.items() if count > 2}
    assert paged == {"DescribeInstances": 3, "DescribeScalingActivities": 12}


def test_a_plan_lists_the_cluster_once_and_the_account_once(cloud):
    assert cloud.plan(cloud.source().account).pools["gpu"].nodes == 1100
    assert cloud.calls["DescribeInstances"] == 6


def test_instances_are_swept_in_batches_and_one_that_has_gone_spares_no_other(cloud):
    ids = [*cloud.instances, "i-0000000000000dead"]
    assert cleanup.delete(cloud.source().account, [Resource("instance", i) for i in ids]) == {}
    assert (cloud.instances, cloud.calls["TerminateInstances"]) == ({}, 3 + 102)


def test_a_pool_is_not_empty_while_an_instance_is_listed():
    with LargeAccount(2) as cloud:
        where = cloud.source().account, cloud.output.creation_id, "gpu"
        cloud.groups.clear()
        assert not cleanup.is_empty(*where)
        assert cleanup.empty_pool(*where) == 2
        assert cleanup.is_empty(*where)


@pytest.mark.parametrize(("code", "passes"), [("IncorrectState", True), ("AccessDenied", False)])
def test_a_refusal_for_a_resources_state_may_pass(code, passes):
    assert cleanup.may_pass(ClientError({"Error": {"Code": code}}, "DeleteVolume")) == passes


def test_a_new_node_that_aws_refuses_to_end_takes_jobs_again():
    idle = {"claims": [], "unsent": [], "controller": False}
    with (
        LargeAccount(1) as cloud,
        mock.patch.object(ClusterClient, "call_once", return_value=idle) as call_once,
    ):
        cloud.failures["TerminateInstanceInAutoScalingGroup"] = "ValidationError"
        asyncio.run(cloud.source().shrink_to("gpu", 0, [], Progress()))
    assert call_once.call_args.args[-1] == AgentClient.undrain


def test_a_console_is_read_once_and_a_pin_costs_one_read():
    with LargeAccount(120) as cloud:
        expected = {key: (cloud.host_key(key),) for key in sorted(cloud.instances)[1:]}
        with mock.patch.object(instances, "nodes_of", wraps=instances.nodes_of) as indexing:
            assert logins(cloud) == expected
        assert indexing.call_count == cloud.calls["DescribeInstances"]
        per_node = ("GetObject", "GetConsoleOutput", "PutObject")
        assert [cloud.calls[name] for name in per_node] == [120, 120, 120]
        assert logins(cloud) == expected
        assert [cloud.calls[name] for name in per_node] == [120, 0, 0]


def test_throttling_beyond_botocores_patience_loses_no_node_switch_or_key():
    with LargeAccount(30) as cloud:
        cloud.stubborn = 7
        assert len(logins(cloud)) == 30
        assert all(node.switches for node in asyncio.run(cloud.source().nodes()))
        assert cloud.throttled["GetConsoleOutput"] >= 7 * 30


def test_throttling_that_never_ends_is_one_error():
    with LargeAccount(3) as cloud:
        cloud.stubborn = 1000
        with pytest.raises(ClusterError, match="RequestLimitExceeded"):
            logins(cloud)


@pytest.mark.parametrize(
    ("pin", "error"), [(b"{", Damaged), (json.dumps({"version": 2}).encode(), BadInput)]
)
def test_a_pin_that_cannot_be_read_is_refused_and_not_replaced(pin, error):
    with LargeAccount(1) as cloud:
        logins(cloud)
        cloud.objects = dict.fromkeys(cloud.objects, pin)
        with pytest.raises(error, match="trust/i-"):
            logins(cloud)
        assert not cloud.calls["GetConsoleOutput"]


def test_a_deadline_that_someone_edited_is_named():
    with LargeAccount(1) as cloud:
        cloud.parameters[cloud.output.aws.deadline_parameter] = "tomorrow"
        with pytest.raises(BadInput, match="deadline is not as Muster wrote it"):
            asyncio.run(AsyncCluster(cloud.source()).status())
