"""What the installed controller may do, and the output that it reads."""

import random

import pytest

from infra.aws import policies, published
from infra.aws.published import ResourceIds, describe
from infra.model.errors import BadInput
from tests.infra.model.planning import config, plan
from tests.rig.policy import Need, allows

ACCOUNT = "us-west-2:123456789012"
BUCKET = "arn:aws:s3:::muster-123456789012-us-west-2"
GROUP = f"arn:aws:autoscaling:{ACCOUNT}:autoScalingGroup:1:autoScalingGroupName/muster"
MADE = ResourceIds(
    vpc_id="vpc-1", guest_security_group="sg-1", scheduler_role_arn="arn", fleet_ids={}
)
CONFIG, PLAN = config(head="gpu"), plan(head="gpu")
HOSTS = [policies.controller_policy(PLAN), policies.head_policy(CONFIG, PLAN)]


def extra_rights(creation_id, stack):
    parameter = f"arn:aws:ssm:{ACCOUNT}:parameter/muster/{creation_id}"
    tagged = {"aws:ResourceTag/muster:cluster": creation_id}
    return [
        Need("autoscaling:SetDesiredCapacity", f"{GROUP}-{creation_id}-gpu.spot"),
        Need("ec2:GetConsoleOutput", f"arn:aws:ec2:{ACCOUNT}:instance/i-1", tagged),
        Need("ssm:GetParameter", f"{parameter}/ssh-key"),
        Need("ssm:GetParameter", f"{parameter}/cluster"),
        Need("ssm:GetParametersByPath", f"{parameter}/secrets/job"),
        Need("ssm:DeleteParameters", f"{parameter}/secrets/job/TOKEN"),
        Need("s3:PutObject", f"{BUCKET}/muster/{stack}/trust/i-1.json"),
        Need("s3:GetObject", f"{BUCKET}/muster/{stack}/queue/x"),
        Need("s3:ListBucket", BUCKET, {"s3:prefix": f"muster/{stack}/queue/"}),
    ]


@pytest.mark.parametrize("policy", HOSTS, ids=["gateway", "head"])
def test_the_controllers_rights_end_at_its_own_stack(policy):
    assert [need for need in extra_rights("abc", "dev") if not allows(policy, need)] == []
    beyond = [
        *extra_rights("abd", "dev2"),
        Need("autoscaling:SetDesiredCapacity", f"{GROUP}-abc-gateway"),
        Need("autoscaling:UpdateAutoScalingGroup", f"{GROUP}-abc-gpu.spot"),
        Need("ssm:PutParameter", f"arn:aws:ssm:{ACCOUNT}:parameter/muster/abc/deadline"),
        Need("ssm:GetParametersByPath", f"arn:aws:ssm:{ACCOUNT}:parameter/muster"),
    ]
    assert [need for need in beyond if allows(policy, need)] == []


def test_an_ordinary_node_has_none_of_them():
    policy = policies.node_policy(CONFIG, PLAN)
    assert [need for need in extra_rights("abc", "dev") if allows(policy, need)] == []


def test_a_gateway_spares_the_head_the_controllers_rights():
    keys = {"head": "gpu", "access": "gateway"}
    assert published.controller_pool(CONFIG, PLAN) == "gpu"
    assert published.controller_pool(config(**keys), plan(**keys)) is None


def test_the_largest_stack_fits_with_text_that_ssm_would_refuse():
    pool = {"instance_type": ["g6.8xlarge", "g5.8xlarge"], "market": "spot-first"}
    keys = {"pools": {f"pool-{n}": pool for n in range(20)}, "head": "pool-0"}
    keys["job_defaults"] = {"setup": "docker inspect -f '{{.Id}}' é"}
    output = describe(config(**keys), plan(**keys), None, MADE)
    text = published.encode(output)
    assert len(text) < 4096
    assert "{{" not in text
    assert published.decode(text, "/p") == output


def test_an_output_that_cannot_fit_is_refused_only_where_it_is_published():
    keys = {"job_defaults": {"setup": random.Random(0).randbytes(7000).hex()}}
    published.check_size(config(**keys), plan(), None)
    with pytest.raises(BadInput, match="job_defaults"):
        published.check_size(config(head="gpu", **keys), PLAN, None)


def test_a_parameter_that_someone_edited_is_named():
    with pytest.raises(BadInput, match="/muster/abc/cluster"):
        published.decode("edited", "/muster/abc/cluster")
