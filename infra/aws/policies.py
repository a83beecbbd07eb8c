"""IAM policy documents, as plain data."""

from collections.abc import Iterable
from typing import Any

from infra.model.config import StackConfig
from infra.model.names import Names
from infra.model.outputs import TAG_CLUSTER
from infra.model.plan import Plan

Document = dict[str, Any]

_S3_WRITES = ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
_ECR_PULLS = ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]


def _statement(
    effect: str, actions: list[str], resources: Iterable[str], condition: Document | None = None
) -> Document:
    statement: Document = {"Effect": effect, "Action": actions, "Resource": sorted(set(resources))}
    return statement | {"Condition": condition} if condition else statement


def _document(statements: list[Document]) -> Document:
    return {"Version": "2012-10-17", "Statement": statements}


def trust(service: str, account: str | None = None) -> Document:
    statement = {"Effect": "Allow", "Principal": {"Service": service}, "Action": "sts:AssumeRole"}
    only_ours = {"Condition": {"StringEquals": {"aws:SourceAccount": account}}} if account else {}
    return _document([{**statement, **only_ours}])


def _arn(plan: Plan, service: str, resource: str) -> str:
    return f"arn:{plan.partition}:{service}:{plan.region}:{plan.account}:{resource}"


def _own_groups(plan: Plan) -> str:
    name = f"{Names(plan.creation_id).prefix}-*"
    return _arn(plan, "autoscaling", f"autoScalingGroup:*:autoScalingGroupName/{name}")


def node_policy(config: StackConfig, plan: Plan) -> Document:
    names, s3 = Names(plan.creation_id), f"arn:{plan.partition}:s3:::"

    def objects(location: str) -> str:
        return f"{s3}{location.removeprefix('s3://').rstrip('/')}/*"

    def parameters(*paths: str) -> list[str]:
        return [_arn(plan, "ssm", f"parameter{path}") for path in paths]

    writable = [f"{plan.store}/jobs", *config.iam.write]
    mounted = [source for source in config.mounts.values() if source.startswith("s3://")]
    readable = [*writable, *config.iam.read, *mounted]
    listable: dict[str, set[str]] = {}
    for location in readable:
        bucket, _, pattern = objects(location).partition("/")
        listable.setdefault(bucket, set()).add(pattern)
    listings = [
        _statement(
            "Allow",
            ["s3:ListBucket"],
            [bucket],
            None if "*" in patterns else {"StringLike": {"s3:prefix": sorted(patterns)}},
        )
        for bucket, patterns in sorted(listable.items())
    ]
    return _document(
        [
            _statement("Allow", ["s3:GetObject"], map(objects, readable)),
            _statement("Allow", _S3_WRITES, map(objects, writable)),
            *listings,
            _statement("Allow", ["ssm:GetParameter"], parameters(names.deadline_parameter)),
            _statement("Allow", ["autoscaling:SetInstanceProtection"], [_own_groups(plan)]),
            _statement("Allow", ["ecr:GetAuthorizationToken"], ["*"]),
            _statement("Allow", _ECR_PULLS, [f"arn:{plan.partition}:ecr:*:*:repository/*"]),
            # `iam.write` and `iam.policies` may grant far more. These hold whatever they say.
            _statement("Deny", ["s3:Put*", "s3:Delete*"], [objects(f"{plan.store}/trust")]),
            _statement("Deny", ["ssm:*"], parameters("/muster/*/ssh-key", "/muster/*/secrets/*")),
            _statement(
                "Deny", ["ssm:GetParametersByPath"], parameters("/", "/muster", "/muster/*")
            ),
        ]
    )


def scheduler_policy(plan: Plan) -> Document:
    """By name and tag, so that it is in place before the things that it removes."""
    removals = [
        "ec2:DeleteFleets",
        "ec2:DeleteNatGateway",
        "ec2:ReleaseAddress",
        "ec2:RevokeSecurityGroupIngress",
        "ec2:TerminateInstances",
    ]
    ours = {"StringEquals": {f"aws:ResourceTag/{TAG_CLUSTER}": plan.creation_id}}
    return _document(
        [
            _statement("Allow", ["autoscaling:DeleteAutoScalingGroup"], [_own_groups(plan)]),
            _statement("Allow", removals, [_arn(plan, "ec2", "*")], ours),
        ]
    )
