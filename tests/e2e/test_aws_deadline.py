"""What holds still on a running stack, and its deadline. The tests follow it, in order."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.runner.backends.aws.stacks import GPU, simulated_stack

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stack():
    with simulated_stack() as made:
        made.configure(pools={"gpu": GPU})
        made.project.up("dev")
        yield made


def deadline_of(reply):
    return datetime.fromisoformat(reply["deadline"])


def guests(stack):
    groups = stack.cloud.client("ec2").describe_security_groups()["SecurityGroups"]
    [rules] = [each["IpPermissions"] for each in groups if each["GroupName"].endswith("-guests")]
    return sorted(each["CidrIp"] for rule in rules for each in rule["IpRanges"])


def test_size_deadline_and_guests_survive_a_refresh_and_an_up(stack):
    first = deadline_of(stack.json("status"))
    assert len(stack.json("scale", "4")["added"]) == 2
    assert deadline_of(stack.json("extend", "2h")) == first + timedelta(hours=2)
    long = stack.json("allow", "127.0.0.8", "--for", "3h")
    assert stack.json("allow", "127.0.0.8", "--for", "5m") == long
    stack.run("allow", "127.0.0.9", "--for", "1h")
    nodes = stack.ids()
    stack.project.refresh("dev")
    stack.project.up("dev")

    status = stack.json("status")
    assert stack.ids() == {node["instance_id"] for node in status["nodes"]} == nodes
    assert (len(nodes), status["pools"]["gpu"]["size"]) == (4, 4)
    assert status["hourly_usd"] == pytest.approx(4 * 2.0144)
    assert deadline_of(status) == first + timedelta(hours=2)
    assert guests(stack) == ["127.0.0.8/32", "127.0.0.9/32"]


def test_each_guest_leaves_at_their_own_time(stack):
    stack.cloud.fire_schedules(at=datetime.now(UTC) + timedelta(hours=2))
    assert (guests(stack), len(stack.nodes())) == (["127.0.0.8/32"], 4)


def test_editing_nodes_resizes_and_status_shows_the_outdated(stack):
    stack.configure(pools={"gpu": GPU | {"nodes": 3, "image": stack.cloud.add_image()}})
    stack.project.up("dev")
    assert len(stack.nodes()) == 3
    stack.run("scale", "gpu=4")
    status = stack.json("status")
    assert [node["outdated"] for node in status["nodes"]] == [True, True, True, False]
    assert "has 3 outdated" in stack.run("status").stdout


def test_scaling_in_never_takes_a_node_from_a_job(stack):
    job, before = stack.hold(2), stack.ids()
    assert f"runs {job}" in stack.refused(125, "scale", "1")
    assert stack.ids() == before
    # The nodes that were drained for it take jobs again.
    assert stack.ranks("--nodes", "2") == ["0/2", "1/2"]
    stack.configure(pools={"gpu": GPU})
    assert {node["name"] for node in stack.json("up")["nodes"]} == stack.nodes_of(job)
    stack.configure(pools={"renamed": GPU})
    assert job in stack.refused(125, "up")
    stack.configure(pools={"gpu": GPU})
    stack.release(job)


def test_a_fired_deadline_leaves_no_instance_and_destroy_still_works(stack):
    [group] = stack.groups("gpu")
    stack.cloud.client("autoscaling").set_instance_protection(
        AutoScalingGroupName=group["AutoScalingGroupName"],
        InstanceIds=sorted(stack.ids()),
        ProtectedFromScaleIn=True,
    )
    for _ in range(2):
        stack.cloud.fire_schedules()
    assert stack.cloud.nodes() == []
    stack.cloud.client("ssm").put_parameter(
        Name=stack.project.outputs("dev")["cluster"]["aws"]["deadline_parameter"],
        Value=datetime.now(UTC).isoformat(),
        Overwrite=True,
    )
    status = stack.json("status")
    assert (status["expired"], status["nodes"], status["hourly_usd"]) == (True, [], 0)
    assert status["cost_usd"] >= round(5 * 2.0144 / 60, 4)
    assert [each["kind"] for each in status["bills_after_deadline"]] == ["store"]
    for words in (["scale", "2"], ["extend", "1h"], ["launch", *stack.workdir, "--", "true"]):
        assert "Run `down --stack dev`, then `up --stack dev`" in stack.refused(2, *words)
    stack.project.destroy("dev")
    assert stack.cloud.leftovers() == []
