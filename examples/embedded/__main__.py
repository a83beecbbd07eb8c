"""A team's own Pulumi program: a bucket of training data, and a cluster that may read it."""

import pulumi
import pulumi_aws as aws

from muster.components import Cluster

settings = pulumi.Config()

if settings.get_bool("local"):
    dataset, needs = "./data", []
    config = {"backend": "local", "pools": {"cpu": {"nodes": 2}}}
else:
    # A cluster is planned before anything is made, so it takes the name and not `bucket.id`.
    name = settings.require("bucket")
    dataset, needs = f"s3://{name}/train", [aws.s3.Bucket("data", bucket=name)]
    config = {
        "ttl": "2h",
        "pools": {"cpu": {"instance_type": "c7i.large", "nodes": 2}},
        "iam": {"read": [dataset]},
    }

config["job_defaults"] = {"env": {"DATASET": dataset}}
config |= settings.get_object("cluster") or {}  # a stack may set any of Muster's keys here

cluster = Cluster("train", config, pulumi.ResourceOptions(depends_on=needs))
cluster.export()
pulumi.export("dataset", dataset)
