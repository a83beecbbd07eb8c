"""A furnished account, for the rig's own tests."""

import json
import subprocess

from tests.rig.sshd import USER, write_key

IMAGE = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
A, B = "us-west-2a", "us-west-2b"


def document(**statement):
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]})


class Account:
    """A network, a key and a role, with short ways to launch into them."""

    def __init__(self, cloud):
        self.cloud, self.ec2, self.scaling = cloud, cloud.client("ec2"), cloud.client("autoscaling")
        self.image = cloud.client("ssm").get_parameter(Name=IMAGE)["Parameter"]["Value"]
        vpc = self.ec2.create_vpc(CidrBlock=cloud.cidr)["Vpc"]["VpcId"]
        self.subnets = {
            zone: self.ec2.create_subnet(
                VpcId=vpc,
                AvailabilityZone=zone,
                CidrBlock=cloud.cidr.replace("0.0/16", f"{n}.0/24"),
            )["Subnet"]["SubnetId"]
            for n, zone in enumerate([A, B], 1)
        }
        self.key = cloud.folder / "key"
        self.ec2.import_key_pair(KeyName="key", PublicKeyMaterial=write_key(self.key))
        self.ec2.create_placement_group(GroupName="close", Strategy="cluster")
        iam = cloud.client("iam")
        services = {"Service": ["ec2.amazonaws.com", "scheduler.amazonaws.com"]}
        trust = document(Action="sts:AssumeRole", Principal=services)
        self.role = iam.create_role(RoleName="role", AssumeRolePolicyDocument=trust)["Role"]["Arn"]
        allowed = document(Action="s3:PutObject", Resource="arn:aws:s3:::store/mine/*")
        iam.put_role_policy(RoleName="role", PolicyName="store", PolicyDocument=allowed)
        iam.create_instance_profile(InstanceProfileName="profile")
        iam.add_role_to_instance_profile(InstanceProfileName="profile", RoleName="role")
        cloud.set_baseline()

    def template(self, **data):
        data = {"ImageId": self.image, "InstanceType": "p4d.24xlarge", "KeyName": "key"} | data
        made = self.ec2.create_launch_template(
            LaunchTemplateName="template", LaunchTemplateData=data
        )
        return {"LaunchTemplateId": made["LaunchTemplate"]["LaunchTemplateId"], "Version": "1"}

    def group(self, size=1, zones=(A,), mixed=None, **data):
        template = self.template(**data)
        launch = {"LaunchTemplate": template}
        if mixed:
            overrides = [{"InstanceType": name} for name in mixed]
            policy = {
                "LaunchTemplate": {"LaunchTemplateSpecification": template, "Overrides": overrides},
                "InstancesDistribution": {"OnDemandPercentageAboveBaseCapacity": 0},
            }
            launch = {"MixedInstancesPolicy": policy}
        self.scaling.create_auto_scaling_group(
            AutoScalingGroupName="group",
            MinSize=0,
            MaxSize=4,
            DesiredCapacity=size,
            VPCZoneIdentifier=",".join(self.subnets[zone] for zone in zones),
            **launch,
        )

    def resize(self, size):
        self.scaling.set_desired_capacity(AutoScalingGroupName="group", DesiredCapacity=size)

    def failure(self):
        activities = self.scaling.describe_scaling_activities(AutoScalingGroupName="group")
        return next(
            a["StatusMessage"] for a in activities["Activities"] if a["StatusCode"] == "Failed"
        )

    def instances(self):
        running = [{"Name": "instance-state-name", "Values": ["running"]}]
        reservations = self.ec2.describe_instances(Filters=running)["Reservations"]
        return [each for reservation in reservations for each in reservation["Instances"]]

    def ssh(self, node, command, address=None):
        known = self.cloud.folder / "known_hosts"
        console = self.ec2.get_console_output(InstanceId=node.id)["Output"]
        known.write_text(
            "* " + console.split("-----BEGIN SSH HOST KEY KEYS-----")[1].splitlines()[1]
        )
        options = [
            f"-oUserKnownHostsFile={known}",
            "-oStrictHostKeyChecking=yes",
            "-oBatchMode=yes",
        ]
        argv = ["ssh", "-F/dev/null", f"-i{self.key}", f"-p{self.cloud.port}", *options]
        target = f"{USER}@{address or node.address}"
        return subprocess.run([*argv, target, command], input="", capture_output=True, text=True)

    def clear(self):
        self.cloud.reset()
        for group in self.scaling.describe_auto_scaling_groups()["AutoScalingGroups"]:
            name = group["AutoScalingGroupName"]
            self.scaling.delete_auto_scaling_group(AutoScalingGroupName=name, ForceDelete=True)
        for each in self.ec2.describe_launch_templates()["LaunchTemplates"]:
            self.ec2.delete_launch_template(LaunchTemplateId=each["LaunchTemplateId"])


def nic(card=0, device=0, kind="efa", **more):
    slot = {"NetworkCardIndex": card, "DeviceIndex": device}
    return slot | {"InterfaceType": kind, "DeleteOnTermination": True, **more}
