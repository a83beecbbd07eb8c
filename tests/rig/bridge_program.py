"""A Pulumi program with one of each resource that Muster may use, for the bridge's tests."""

import base64
import json

import pulumi
import pulumi_aws as aws

config = pulumi.Config("muster")
subnet_cidr = config.require_object("network")["cidr"].replace(".0.0/16", ".1.0/24")
image = aws.ssm.get_parameter(
    name="/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-x86_64"
).insecure_value
tags = {"purpose": config.get("purpose", "first")}


def document(**statement):
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]})


vpc = aws.ec2.Vpc(
    "vpc", cidr_block=config.require_object("network")["cidr"], enable_dns_hostnames=True, tags=tags
)
subnet = aws.ec2.Subnet(
    "subnet",
    vpc_id=vpc.id,
    cidr_block=subnet_cidr,
    availability_zone="us-west-2a",
    map_public_ip_on_launch=True,
    tags=tags,
)
internet = aws.ec2.InternetGateway("internet", vpc_id=vpc.id, tags=tags)
address = aws.ec2.Eip("address", domain="vpc", tags=tags)
nat = aws.ec2.NatGateway("nat", subnet_id=subnet.id, allocation_id=address.id, tags=tags)
table = aws.ec2.RouteTable(
    "table",
    vpc_id=vpc.id,
    routes=[{"cidr_block": "0.0.0.0/0", "gateway_id": internet.id}],
    tags=tags,
)
aws.ec2.RouteTableAssociation("association", subnet_id=subnet.id, route_table_id=table.id)
private = aws.ec2.RouteTable("private", vpc_id=vpc.id)
aws.ec2.Route(
    "route", route_table_id=private.id, destination_cidr_block="0.0.0.0/0", nat_gateway_id=nat.id
)
aws.ec2.VpcEndpoint(
    "s3",
    vpc_id=vpc.id,
    service_name="com.amazonaws.us-west-2.s3",
    route_table_ids=[private.id],
    tags=tags,
)
firewall = aws.ec2.SecurityGroup("firewall", vpc_id=vpc.id, tags=tags)
itself = {"security_group_id": firewall.id, "referenced_security_group_id": firewall.id}
aws.vpc.SecurityGroupIngressRule("in", ip_protocol="-1", description="peers", tags=tags, **itself)
aws.vpc.SecurityGroupEgressRule("out", ip_protocol="-1", tags=tags, **itself)
aws.vpc.SecurityGroupEgressRule(
    "world", ip_protocol="-1", security_group_id=firewall.id, cidr_ipv4="0.0.0.0/0"
)
aws.vpc.SecurityGroupIngressRule(
    "ssh",
    ip_protocol="tcp",
    from_port=22,
    to_port=22,
    security_group_id=firewall.id,
    cidr_ipv4="127.0.0.1/32",
)
placement = aws.ec2.PlacementGroup("placement", strategy="cluster", tags=tags)
key = aws.ec2.KeyPair("key", public_key=config.require("public_key"), tags=tags)
services = ["ec2.amazonaws.com", "scheduler.amazonaws.com"]
role = aws.iam.Role(
    "role",
    assume_role_policy=document(Action="sts:AssumeRole", Principal={"Service": services}),
    tags=tags,
)
aws.iam.RolePolicy(
    "inline", role=role.id, policy=document(Action="autoscaling:Delete*", Resource="*")
)
aws.iam.RolePolicyAttachment(
    "attached", role=role.name, policy_arn="arn:aws:iam::aws:policy/AmazonSSMManagedInstanceCore"
)
profile = aws.iam.InstanceProfile("profile", role=role.name, tags=tags)
secret = aws.ssm.Parameter("secret", type="SecureString", value="hidden-value", tags=tags)
aws.ssm.Parameter(
    "kept",
    name="/kept",
    type="String",
    value="v",
    opts=pulumi.ResourceOptions(retain_on_delete=True),
)
template = aws.ec2.LaunchTemplate(
    "template",
    image_id=image,
    instance_type="p4d.24xlarge",
    key_name=key.key_name,
    iam_instance_profile={"arn": profile.arn},
    placement={"group_name": placement.name},
    user_data=base64.b64encode(b"#!/bin/sh\n").decode(),
    metadata_options={"http_tokens": "required"},
    update_default_version=True,
    block_device_mappings=[
        {
            "device_name": "/dev/xvda",
            "ebs": {"volume_size": 200, "volume_type": "gp3", "encrypted": "true"},
        }
    ],
    network_interfaces=[
        {
            "network_card_index": card,
            "device_index": min(card, 1),
            "interface_type": "efa-only" if card else "efa",
            "security_groups": [firewall.id],
            "delete_on_termination": "true",
        }
        for card in range(4)
    ],
    tag_specifications=[{"resource_type": "instance", "tags": tags}],
    tags=tags,
)
version = template.latest_version.apply(str)
sized = {"min_size": 0, "max_size": 4, "desired_capacity": 1, "vpc_zone_identifiers": [subnet.id]}
targets = aws.lb.TargetGroup("targets", port=80, protocol="HTTP", vpc_id=vpc.id)
group = aws.autoscaling.Group(
    "plain",
    launch_template={"id": template.id, "version": version},
    target_group_arns=[targets.arn],
    suspended_processes=["AZRebalance"],
    wait_for_capacity_timeout="0",
    tags=[{"key": "purpose", "value": tags["purpose"], "propagate_at_launch": True}],
    opts=pulumi.ResourceOptions(
        ignore_changes=["desiredCapacity"], custom_timeouts=pulumi.CustomTimeouts(delete="20m")
    ),
    **sized,
)
aws.autoscaling.Group(
    "mixed",
    mixed_instances_policy={
        "instances_distribution": {"on_demand_percentage_above_base_capacity": 0},
        "launch_template": {
            "launch_template_specification": {
                "launch_template_id": template.id,
                "version": version,
            },
            "overrides": [{"instance_type": "p4de.24xlarge"}, {"instance_type": "p4d.24xlarge"}],
        },
    },
    **sized,
)
aws.autoscaling.Policy(
    "cpu",
    autoscaling_group_name=group.name,
    policy_type="TargetTrackingScaling",
    target_tracking_configuration={
        "predefined_metric_specification": {"predefined_metric_type": "ASGAverageCPUUtilization"},
        "target_value": 60,
    },
)
aws.ec2.Fleet(
    "fleet",
    type="instant",
    terminate_instances=True,
    launch_template_configs=[
        {
            "launch_template_specification": {"launch_template_id": template.id, "version": "1"},
            "overrides": [{"subnet_id": subnet.id, "instance_type": "p4d.24xlarge"}],
        }
    ],
    on_demand_options={"min_target_capacity": 1, "single_availability_zone": True},
    target_capacity_specification={
        "default_target_capacity_type": "on-demand",
        "total_target_capacity": 1,
    },
    tags=tags,
)
gateway = aws.ec2.Instance(
    "gateway",
    ami=image,
    instance_type="t3.micro",
    subnet_id=subnet.id,
    key_name=key.key_name,
    vpc_security_group_ids=[firewall.id],
    associate_public_ip_address=True,
    iam_instance_profile=profile.name,
    user_data_base64=base64.b64encode(b"#!/bin/sh\n").decode(),
    metadata_options={"http_tokens": "required"},
    root_block_device={"encrypted": True, "volume_type": "gp3"},
    tags=tags,
)
schedules = aws.scheduler.ScheduleGroup("schedules", tags=tags)
aws.scheduler.Schedule(
    "deadline",
    group_name=schedules.name,
    schedule_expression="rate(5 minutes)",
    start_date="2099-01-01T00:00:00Z",
    flexible_time_window={"mode": "OFF"},
    target={
        "arn": "arn:aws:scheduler:::aws-sdk:autoscaling:deleteAutoScalingGroup",
        "role_arn": role.arn,
        "input": pulumi.Output.json_dumps(
            {"AutoScalingGroupName": group.name, "ForceDelete": True}
        ),
    },
)
pulumi.export("group", group.name)
pulumi.export("secret", secret.value)
pulumi.export("gateway", gateway.public_ip)
