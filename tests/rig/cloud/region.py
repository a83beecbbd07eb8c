"""One region of one simulated account: moto's backends, and the state that moto lacks."""

from moto.ec2.models import ec2_backends
from moto.ec2.models.instance_types import INSTANCE_TYPE_OFFERINGS
from moto.iam.models import iam_backends
from moto.scheduler.models import scheduler_backends
from moto.ssm.models import ssm_backends

from . import images


class Region:
    def __init__(self, cloud, name):
        self.cloud = cloud
        self.name = name
        self.account = cloud.account
        self.ec2 = ec2_backends[self.account][name]
        self.ssm = ssm_backends[self.account][name]
        self.scheduler = scheduler_backends[self.account][name]
        self.groups, self.deleted_groups = {}, {}
        self.fleets = {}
        self.placement_groups = {}
        self.reservations = {}
        self.offerings = {}
        for offer in INSTANCE_TYPE_OFFERINGS["availability-zone"].get(name, []):
            self.offerings.setdefault(offer["InstanceType"], []).append(offer["Location"])
        images.seed(self)

    @property
    def iam(self):
        return iam_backends[self.account]["aws"]

    def arn(self, service, resource):
        return f"arn:aws:{service}:{self.name}:{self.account}:{resource}"

    def tags(self, resource_id):
        return dict(self.ec2.tags.get(resource_id, {}))

    def instances(self):
        """Those that are not terminated, oldest first."""
        return [each for each in self.ec2.all_instances() if each.state != "terminated"]
