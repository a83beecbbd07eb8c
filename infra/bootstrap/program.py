"""The bootstrap program. Each output is a variable to set in the GitHub repository."""

import json
from ipaddress import IPv4Network

import pulumi
import pulumi_aws as aws

from infra.aws.account import Account, explained, filters
from infra.bootstrap import access
from infra.engine import pulumi_config, refusals
from infra.model.errors import BadInput

# Longer than GitHub lets a job run, so that the last step can still destroy the stack.
SESSION_SECONDS = 7 * 3600
_OURS = "muster:bootstrap"


def run() -> None:
    config = pulumi.Config()
    tags = {_OURS: f"{pulumi.get_project()}/{pulumi.get_stack()}"}
    with refusals(), explained():
        subjects = access.subjects(
            config.get("repository") or "", config.get("default_branch") or "main"
        )
        account = Account.from_pulumi(pulumi_config())
        blocks = _subnet_blocks(account, config.get("cidr") or "10.77.0.0/16")
        provider_arn = _identity_provider(account, tags)
    bucket = _state_bucket(tags)
    key = aws.kms.Key(
        "state", description="Secrets in Pulumi's state", enable_key_rotation=True, tags=tags
    )
    # Its own policy covers the roles named muster-*, so it must not be one.
    role = aws.iam.Role(
        "github-muster",
        assume_role_policy=provider_arn.apply(lambda arn: json.dumps(access.trust(arn, subjects))),
        max_session_duration=SESSION_SECONDS,
        tags=tags,
    )
    policies = {
        "clusters": access.caller_policy(account.partition),
        "state": pulumi.Output.all(bucket.arn, key.arn).apply(lambda a: access.state_policy(*a)),
    }
    for name, document in policies.items():
        aws.iam.RolePolicy(
            name, name=name, role=role.name, policy=pulumi.Output.json_dumps(document)
        )
    where = f"?region={account.region}&awssdk=v2"
    pulumi.export("MUSTER_ROLE_ARN", role.arn)
    pulumi.export("MUSTER_REGION", account.region)
    pulumi.export("MUSTER_STATE_URL", pulumi.Output.concat("s3://", bucket.bucket, where))
    pulumi.export("MUSTER_SECRETS_PROVIDER", pulumi.Output.concat("awskms://", key.key_id, where))
    if config.get_bool("network", True):
        pulumi.export("MUSTER_NETWORK", _network(*blocks, tags))


def _identity_provider(account: Account, tags: dict[str, str]) -> pulumi.Output[str]:
    """An account has at most one for GitHub, so one that someone else made is used as it is."""
    arn = f"arn:{account.partition}:iam::{account.id}:oidc-provider/{access.ISSUER}"
    iam = account.client("iam")
    if {"Arn": arn} in iam.list_open_id_connect_providers()["OpenIDConnectProviderList"]:
        return pulumi.Output.from_input(arn)
    # Once it exists, the next update drops it from the state. Other repositories may rely on it.
    return aws.iam.OpenIdConnectProvider(
        "github",
        url=f"https://{access.ISSUER}",
        client_id_lists=[access.AUDIENCE],
        tags=tags,
        opts=pulumi.ResourceOptions(retain_on_delete=True),
    ).arn


def _state_bucket(tags: dict[str, str]) -> aws.s3.Bucket:
    bucket = aws.s3.Bucket("state", bucket_prefix="pulumi-state-", tags=tags)
    aws.s3.BucketVersioning(
        "state", bucket=bucket.id, versioning_configuration={"status": "Enabled"}
    )
    aws.s3.BucketPublicAccessBlock(
        "state",
        bucket=bucket.id,
        block_public_acls=True,
        block_public_policy=True,
        ignore_public_acls=True,
        restrict_public_buckets=True,
    )
    return bucket


def _subnet_blocks(account: Account, cidr: str) -> tuple[str, dict[str, str]]:
    """The VPC's range, and a sixteenth of it for each zone, by the zone's letter."""
    try:
        blocks = list(IPv4Network(cidr).subnets(prefixlen_diff=4))
    except ValueError:
        raise BadInput(f"cidr: {cidr!r} is not a range like 10.77.0.0/16.") from None
    plain = filters({"zone-type": "availability-zone", "state": "available"})
    zones = account.client("ec2").describe_availability_zones(Filters=plain)["AvailabilityZones"]
    names = sorted(zone["ZoneName"] for zone in zones)
    return cidr, {name: str(blocks[ord(name[-1]) - ord("a")]) for name in names}


def _network(cidr: str, blocks: dict[str, str], tags: dict[str, str]) -> pulumi.Output[str]:
    """Public subnets alone, which cost nothing while no stack is up."""
    tags = tags | {"Name": "muster-branches"}
    vpc = aws.ec2.Vpc("branches", cidr_block=cidr, enable_dns_hostnames=True, tags=tags)
    gateway = aws.ec2.InternetGateway("branches", vpc_id=vpc.id, tags=tags)
    table = aws.ec2.RouteTable("branches", vpc_id=vpc.id, tags=tags)
    aws.ec2.Route(
        "internet",
        route_table_id=table.id,
        destination_cidr_block="0.0.0.0/0",
        gateway_id=gateway.id,
    )
    for zone, block in blocks.items():
        subnet = aws.ec2.Subnet(
            zone, vpc_id=vpc.id, cidr_block=block, availability_zone=zone, tags=tags
        )
        aws.ec2.RouteTableAssociation(zone, subnet_id=subnet.id, route_table_id=table.id)
    return vpc.id
