import pytest

from runner import import_file
from tests.runner.formats.files import OWN, noted

LEAST = "cluster_id: demo\nregion: us-east-1\nkeypair: laptop\n"


def test_generations_may_mix():
    imported = import_file(OWN / "ec2-cluster.yaml")
    assert imported.stack == "bench-4node-cluster7"
    assert imported.config == {
        "pools": {
            "nodes": {
                "instance_type": "c7i.xlarge",
                "nodes": 4,
                "image": "al2023",
                "efa": False,
                "placement": True,
                "disk": {"gb": 150, "type": "io1", "iops": 5000},
            }
        },
        "zones": ["us-west-2b"],
        "tags": {"team": "vision"},
    }
    assert noted(imported, "cluster_create_timeout_secs", "no idle time")


def test_defaults(importing):
    pool = importing(LEAST).config["pools"]["nodes"]
    assert (pool["instance_type"], pool["nodes"], pool["disk"]) == ("m5.large", 1, {"gb": 100})


@pytest.mark.parametrize(
    "keys",
    [
        ("vpc", "subnet", "ami", "iam_role", "security_groups"),
        ("vpc_id", "subnet_id", "ami_id", "iam_ec2_role_name", "security_group_ids"),
        ("vpc_id", "subnet_id", "ami_id", "iam_role", "sg_list"),
    ],
)
def test_every_generations_names(importing, keys):
    values = ("vpc-0a1b2c3d", "subnet-0a1b2c3d", "ami-0a1b2c3d", "trainer", "[sg-0a1b2c3d]")
    lines = "".join(f"{key}: {value}\n" for key, value in zip(keys, values, strict=True))
    config = importing(LEAST + lines).config
    assert config["pools"]["nodes"]["image"] == "ami-0a1b2c3d"
    assert config["iam"] == {"instance_profile": "trainer"}
    assert config["network"] == {
        "vpc_id": "vpc-0a1b2c3d",
        "subnet_ids": ["subnet-0a1b2c3d"],
        "security_group_ids": ["sg-0a1b2c3d"],
    }


def test_what_a_new_vpc_or_a_root_disk_cannot_have_is_noted(importing):
    imported = importing(LEAST + "security_groups: [sg-0a1b2c3d]\nebs_type: st1\n")
    assert "network" not in imported.config
    assert noted(imported, "security_groups[0]", "new VPC")
    assert noted(imported, "ebs_type", "gp3 is used")


def test_two_names_for_one_key_have_to_agree(refusal):
    said = refusal(LEAST + "num_instances: 2\nnode_count: 3\n")
    assert "line 5: node_count disagrees with num_instances on line 4" in said
