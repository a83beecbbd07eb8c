"""The public images, and the SSM parameters that name them."""

import secrets
from typing import NamedTuple

from moto.core.utils import utcnow
from moto.ec2.models.amis import Ami
from moto.ssm.models import Parameter

AMAZON, CANONICAL = "898082745236", "099720109477"
PYTORCH_RELEASES = [
    "2.7-ubuntu-22.04",
    "2.10-ubuntu-24.04",
    "2.12-ubuntu-24.04",
    "2.13-ubuntu-26.04",
    "2.13-amazon-linux-2023",
]


class Published(NamedTuple):
    name: str
    architecture: str = "x86_64"
    gb: int = 8
    owner: str = AMAZON

    @property
    def root_device(self):
        is_amazon_linux = "amazon-linux" in self.name or "al2023" in self.name
        return "/dev/xvda" if is_amazon_linux else "/dev/sda1"


def _catalogue():
    for arch, debian_arch in (("x86_64", "amd64"), ("arm64", "arm64")):
        for system in ("ubuntu-22.04", "ubuntu-24.04", "amazon-linux-2023"):
            path = f"deeplearning/ami/{arch}/base-oss-nvidia-driver-gpu-{system}/latest/ami-id"
            yield (
                path,
                Published(f"Deep Learning Base OSS Nvidia Driver GPU AMI ({system})", arch, 75),
            )
        for release in PYTORCH_RELEASES:
            path = f"deeplearning/ami/{arch}/oss-nvidia-driver-gpu-pytorch-{release}/latest/ami-id"
            yield (
                path,
                Published(f"Deep Learning OSS Nvidia Driver AMI GPU PyTorch {release}", arch, 30),
            )
        for version, disk in (("22.04", "gp2"), ("24.04", "gp3")):
            release = f"canonical/ubuntu/server/{version}/stable/current"
            path = f"{release}/{debian_arch}/hvm/ebs-{disk}/ami-id"
            name = f"ubuntu/images/hvm-ssd/ubuntu-{version}-{debian_arch}-server"
            yield path, Published(name, arch, 8, CANONICAL)
        path = f"ami-amazon-linux-latest/al2023-ami-kernel-default-{arch}"
        yield path, Published(f"al2023-ami-2023-kernel-6.1-{arch}", arch, 8)
    path = "neuron/dlami/multi-framework/ubuntu-24.04/latest/image_id"
    yield path, Published("Deep Learning AMI Neuron (Ubuntu 24.04)", "x86_64", 100)


CATALOGUE = {f"/aws/service/{path}": image for path, image in _catalogue()}


class Image(Ami):
    @property
    def block_device_mappings(self):
        disk = {
            "SnapshotId": self.ebs_snapshot.id,
            "VolumeSize": self.ebs_snapshot.volume.size,
            "VolumeType": "gp3",
            "DeleteOnTermination": True,
        }
        return [{"DeviceName": self.root_device_name, "Ebs": disk}]


def register(region, published):
    image = Image(
        region.ec2,
        f"ami-{secrets.token_hex(9)[:17]}",
        name=published.name,
        owner_id=published.owner,
        public=True,
        architecture=published.architecture,
        virtualization_type="hvm",
        root_device_type="ebs",
        root_device_name=published.root_device,
        region_name=f"{region.name}a",
    )
    image.ena_support = True
    image.ebs_snapshot.volume.size = published.gb
    region.ec2.amis[image.id] = image
    return image.id


def publish(region, path):
    """Release a new image under a public parameter."""
    versions = region.ssm._parameters[path]
    parameter = Parameter(
        account_id=region.account,
        name=path,
        value=register(region, CATALOGUE[path]),
        parameter_type="String",
        description=None,
        allowed_pattern=None,
        keyid=None,
        last_modified_date=utcnow().timestamp(),
        version=len(versions) + 1,
        data_type="text",
    )
    versions.append(parameter)


def seed(region):
    region.ssm._parameters.latest_amis_loaded = True  # moto's would name images that we lack
    for path in CATALOGUE:
        publish(region, path)
