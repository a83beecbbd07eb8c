import json

import pytest
import yaml

from tests.rig.sshd import USER

pytestmark = pytest.mark.slow

ALL_REDUCE = """
import json, os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
names = ("RANK", "CUDA_VISIBLE_DEVICES", "GREETING")
print("seen", json.dumps([int(total), *map(os.environ.get, names)]), flush=True)
dist.destroy_process_group()
"""


def test_torchrun_runs_from_a_resource_spec_with_two_ssh_groups(project, loopback_hosts):
    """Each group has a port and a key of its own, and the SSH config knows neither."""
    groups = {"lab": loopback_hosts(1), "office": loopback_hosts(1)}
    document = {
        "nodes": [
            {"address": groups["office"][0].address, "gpus": [5], "ssh_config": "office"},
            {
                "address": groups["lab"][0].address,
                "gpus": [3, 1],
                "ssh_config": "lab",
                "chief": True,
            },
        ],
        "ssh": {
            name: {
                "username": USER,
                "port": hosts.port,
                "key_file": str(hosts.identity),
                "python_venv": "source ~/activate",
                "shared_envs": {"GREETING": f"$VENV in the {name}"},
            }
            for name, hosts in groups.items()
        },
    }
    for name, hosts in groups.items():
        (hosts[0].home / "activate").write_text(f"VENV={name}-venv\n")
    known_hosts = " ".join(str(hosts.known_hosts) for hosts in groups.values())
    (project.root / "ssh_config").write_text(f"UserKnownHostsFile {known_hosts}\n")
    (project.root / "resource_spec.yml").write_text(yaml.safe_dump(document))
    (project.root / "reduce.py").write_text(ALL_REDUCE)

    flags = ["--hosts", "resource_spec.yml", "--ssh-config", "ssh_config"]
    result = project.runner(
        "launch", "--no-file", *flags, "--launcher", "torchrun", "--", "reduce.py", check=True
    )
    seen = [line.partition("seen ")[2] for line in result.stdout.splitlines()]
    assert sorted(map(json.loads, filter(None, seen))) == [
        [6, "0", "1,3", "lab-venv in the lab"],
        [6, "1", "1,3", "lab-venv in the lab"],
        [6, "2", "5", "office-venv in the office"],
    ]


def test_an_inline_list_goes_through_the_ssh_config(project, loopback_hosts):
    hosts = loopback_hosts(2)
    flags = ["--hosts", "node[0-1],node0", "--ssh-config", hosts.ssh_config]
    result = project.runner("exec", *flags, "--json", "--", "printenv", "HOME", check=True)
    assert [each["stdout"] for each in json.loads(result.stdout)] == [f"{n.home}\n" for n in hosts]
    assert "node0 is listed twice" in result.stderr


def test_a_key_that_is_only_on_the_chief_gives_way_to_the_users_own(project, loopback_hosts):
    hosts = loopback_hosts(1)
    hosts.hostfile.write_text("nodes: [{address: node0}]\nssh: {key_file: /on/the/chief}\n")
    result = project.runner("exec", *hosts.args, "--", "true", check=True)
    assert "key_file /on/the/chief is not on this machine" in result.stderr
