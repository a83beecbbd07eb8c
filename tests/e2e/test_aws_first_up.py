"""A first `up` on an account that is slower and busier than moto. The tests run in order."""

import asyncio

import pytest
from moto.ec2.models.instances import StateReason

from infra.model.errors import ClusterError
from runner.backends.open import open_stack
from runner.backends.select import provisioner_for
from runner.progress import Progress
from runner.pulumi_cli.config import StackSettings
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject
from tests.e2e.test_aws_unrecorded import forget
from tests.rig import processes, wait_for
from tests.rig.cloud import api, instances
from tests.runner.backends.aws.stacks import GPU, A, simulated_stack

pytestmark = pytest.mark.slow

NO_PROFILE = "Value (x) for parameter iamInstanceProfile.name is invalid."
NO_KEY = "Client.InvalidKMSKey.InvalidState: The KMS key provided is in an incorrect state"


@pytest.fixture(scope="module")
def stack():
    with simulated_stack() as made:
        pool = GPU | {"nodes": 1, "max_nodes": 1, "provision": "fleet"}
        made.configure(pools={"gpu": pool}, zones=[A])
        yield made


def add_guard_duty(ec2, vpc_id):
    def tags(kind):
        return [{"ResourceType": kind, "Tags": [{"Key": "GuardDutyManaged", "Value": "true"}]}]

    group = ec2.create_security_group(
        GroupName=f"GuardDutyManagedSecurityGroup-{vpc_id}",
        Description="GuardDuty",
        VpcId=vpc_id,
        TagSpecifications=tags("security-group"),
    )
    endpoint = ec2.create_vpc_endpoint(
        VpcId=vpc_id,
        VpcEndpointType="Interface",
        ServiceName="com.amazonaws.us-west-2.guardduty-data",
        TagSpecifications=tags("vpc-endpoint"),
    )
    return group["GroupId"], endpoint["VpcEndpoint"]["VpcEndpointId"]


def test_up_carries_on_after_a_kill_past_guard_duty_and_a_new_profile(stack, monkeypatch):
    cloud, killed = stack.cloud, []
    ec2 = cloud.client("ec2")
    (default_vpc,) = (each["VpcId"] for each in ec2.describe_vpcs()["Vpcs"])
    elsewhere = add_guard_duty(ec2, default_vpc)

    def kill(region, params):
        """AWS goes on to make the subnet, and Pulumi never hears of it."""
        processes.kill_all(stack.project.processes)
        killed.append(params["VpcId"])

    with monkeypatch.context() as patch:
        patch.setitem(api.HANDLERS, "ec2:CreateSubnet", kill)
        up = stack.spawn("up")
        wait_for(lambda: killed, "the subnet to be asked for", 180)
        up.communicate()
    in_ours = add_guard_duty(ec2, killed[0])

    launch = instances.launch

    def launch_once_iam_has_caught_up(*request):
        if len(cloud.calls("ec2:CreateFleet")) == 1:
            raise api.AwsError("InvalidParameterValue", NO_PROFILE)
        return launch(*request)

    monkeypatch.setattr(instances, "launch", launch_once_iam_has_caught_up)
    assert "cannot have" not in stack.run("up").stderr
    assert (len(stack.nodes()), len(cloud.calls("ec2:CreateFleet"))) == (1, 2)
    assert len(ec2.describe_vpcs()["Vpcs"]) == 2
    deleted = str([call.params for call in cloud.calls("ec2:Delete*")])
    assert [each in deleted for each in (*in_ours, *elsewhere)] == [True, True, False, False]


def test_up_spares_unrecorded_machines_that_may_have_jobs(stack, monkeypatch):
    before = stack.ids()
    forget(stack, "Fleet")
    stack.project.activate(monkeypatch)
    project = PulumiProject()
    settings, state = StackSettings.of_stack(project, "dev"), StackState.read(project, "dev")
    provisioner = provisioner_for(settings, project.name, "dev", state)

    async def recover():
        await provisioner.open(project)
        await provisioner._recover(project, Progress())

    with pytest.raises(ClusterError, match="left a fleet that may have jobs"):
        asyncio.run(recover())
    assert stack.ids() == before != set()


def test_a_node_that_ec2_ends_is_explained(stack, monkeypatch):
    stack.project.activate(monkeypatch)
    backend = open_stack("dev")

    async def ask():
        (node,) = await backend.nodes()
        stack.cloud.reclaim(node.instance_id)
        stack.cloud.node(node.instance_id).instance.state_reason = StateReason(NO_KEY, "Client")
        assert await backend.refusal("gpu", 1, (), Progress()) == NO_KEY
        with pytest.raises(ClusterError, match=f"has been terminated. {NO_KEY}"):
            await backend.login(node)

    asyncio.run(asyncio.wait_for(ask(), 30))
