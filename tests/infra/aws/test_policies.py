import pytest

from infra.aws.policies import node_policy, scheduler_policy
from tests.infra.model.planning import config, plan
from tests.rig.policy import Need, allows

BUCKET = "arn:aws:s3:::muster-123456789012-us-west-2"
STORE = f"{BUCKET}/muster/dev"
PARAMETER = "arn:aws:ssm:us-west-2:123456789012:parameter/muster"
GROUP = "arn:aws:autoscaling:us-west-2:123456789012:autoScalingGroup:1:autoScalingGroupName/muster"
EVERYTHING = {"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}


def policy(**keys):
    return node_policy(config(**keys), plan(**keys))


@pytest.mark.parametrize(
    ("need", "allowed"),
    [
        *(
            (Need(f"s3:{action}", f"{STORE}/jobs/1/trust/log"), True)
            for action in ("GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload")
        ),
        (Need("s3:ListBucket", BUCKET, {"s3:prefix": "muster/dev/jobs/"}), True),
        (Need("s3:ListBucket", BUCKET, {"s3:prefix": "muster/"}), False),
        (Need("s3:GetObject", f"{STORE}2/jobs/1/log"), False),
        (Need("ssm:GetParameter", f"{PARAMETER}/abc/deadline"), True),
        (Need("ssm:PutParameter", f"{PARAMETER}/abc/deadline"), False),
        (Need("autoscaling:SetInstanceProtection", f"{GROUP}-abc-gpu.spot"), True),
        (Need("autoscaling:SetInstanceProtection", f"{GROUP}-abd-gpu.spot"), False),
        (Need("ecr:GetAuthorizationToken"), True),
        (Need("ecr:BatchGetImage", "arn:aws:ecr:us-east-1:763104351884:repository/torch"), True),
    ],
)
def test_a_node_may_do_its_work_and_no_more(need, allowed):
    assert allows(policy(), need) == allowed


@pytest.mark.parametrize(
    "need",
    [
        Need("s3:PutObject", f"{STORE}/trust/i-1"),
        Need("s3:DeleteObject", f"{STORE}/trust/i-1"),
        Need("ssm:GetParameter", f"{PARAMETER}/abc/ssh-key"),
        Need("ssm:GetParameters", f"{PARAMETER}/abc/secrets/job/TOKEN"),
        Need("ssm:GetParametersByPath", f"{PARAMETER}/abc"),
    ],
)
def test_no_added_policy_opens_host_keys_or_secrets(need):
    assert not allows([policy(), EVERYTHING], need)


def test_prefixes_and_mounts_grant_what_they_name():
    made = policy(iam={"read": "s3://data", "write": "s3://out/a/"}, mounts={"/m": "s3://more/b"})
    wanted = ["data/x", "out/a/x", "out/ab", "more/b/x"]
    for action, expected in (("Get", [1, 1, 0, 1]), ("Put", [0, 1, 0, 0])):
        found = [allows(made, Need(f"s3:{action}Object", f"arn:aws:s3:::{key}")) for key in wanted]
        assert found == expected
    assert allows(made, Need("s3:ListBucket", "arn:aws:s3:::data"))


def test_the_deadline_removes_only_its_own_cluster():
    nat = "arn:aws:ec2:us-west-2:123456789012:natgateway/nat-1"
    for owner in ("abc", "abd"):
        tagged = Need("ec2:DeleteNatGateway", nat, {"aws:ResourceTag/muster:cluster": owner})
        named = Need("autoscaling:DeleteAutoScalingGroup", f"{GROUP}-{owner}-gateway")
        assert [allows(scheduler_policy(plan()), n) for n in (tagged, named)] == [
            owner == "abc"
        ] * 2
