import math
from dataclasses import replace

import pytest
import yaml
from moto.ec2.models.instance_types import INSTANCE_TYPES

from runner import BadInput, Connectivity, DeviceSpec, DeviceType, Node, ResourceSpec, SSHConfig
from runner.domain.hardware import GpuLinks
from runner.spec.measurements import Measurement
from runner.spec.nodes import from_node, links_of_model, parse_nvidia_smi
from runner.spec.render import node_rows

FILE = """\
nodes:
  - {address: "2001:db8::2", cpus: [1], ssh_config: lab}
  - {address: a, gpus: [0, 2], chief: true, network_bandwidth: 100}
  - {address: b, gpus: [0], ssh_config: lab, network_bandwidth: 25}
ssh:
  lab: {username: ana, key_file: ~/k, python_venv: . v/bin/activate, shared_envs: {A: $B}}
"""
NVIDIA_SMI = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV4\tSYS\tPIX\t0-15\t0\t\tN/A
GPU1\tNV4\t X \tSYS\tPIX\t0-15\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\t16-31\t1\t\tN/A
NIC0\tPIX\tPIX\tSYS\t X

Legend:

  X    = Self
GPU 0: NVIDIA RTX A6000 (UUID: GPU-0)
\t Link 0: 14.062 GB/s
\t Link 1: <inactive>
GPU 1: NVIDIA RTX A6000 (UUID: GPU-1)
\t Link 0: 14.062 GB/s
0, 4, 16
1, 4, 16
2, 3, 8
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "resource_spec.yml").write_text(FILE)
    return ResourceSpec(tmp_path / "resource_spec.yml")


def on_ec2(name, instance_type="p5.48xlarge", efa=32, zone="a", switches="xyz"):
    node = Node(name, "gpu", name, slots=8, accelerator="nvidia", accelerators=8, zone=zone)
    node = replace(node, efa_interfaces=efa, instance_type=instance_type, switches=tuple(switches))
    return from_node(node, INSTANCE_TYPES[instance_type])


def test_it_offers_what_autodists_does(spec):
    assert (spec.chief, spec.nodes) == ("a", {"a", "b", "2001:db8::2"})
    assert (spec.num_gpus, spec.num_cpus, len(spec.devices)) == (3, 4, 7)
    assert spec.node_gpu_devices == {"a": ["a:GPU:0", "a:GPU:2"], "b": ["b:GPU:0"]}
    assert spec.node_cpu_devices["2001:db8::2"] == ["2001:db8::2:CPU:0", "2001:db8::2:CPU:1"]
    assert [name for name, _ in spec.cpu_only_devices] == spec.node_cpu_devices["2001:db8::2"]
    assert dict(spec.gpu_devices)["a:GPU:2"].host_device == dict(spec.cpu_devices)["a:CPU:0"]
    assert spec.ssh_group == {"a": None, "b": "lab", "2001:db8::2": "lab"}
    assert spec.ssh_config_map["b"] == SSHConfig("ana", 22, ". v/bin/activate", "~/k", {"A": "$B"})
    assert spec.network_bandwidth == {"a": 100, "b": 25, "2001:db8::2": 1}


def test_a_devices_name_splits_at_its_last_two_colons():
    device = DeviceSpec.from_string("2001:db8::2:GPU:11")
    assert (device.host_address, device.device_index) == ("2001:db8::2", 11)
    assert {device} == {DeviceSpec("2001:db8::2", None, DeviceType.GPU, 11)}
    assert device.name_string() == "2001:db8::2:GPU:11"


@pytest.mark.parametrize(
    ("a", "b", "kind", "gbps"),
    [
        ("a:GPU:0", "a:GPU:0", Connectivity.SAME, math.inf),
        ("2001:db8::2:CPU:0", "2001:db8::2:CPU:1", Connectivity.SAME, math.inf),
        ("a:CPU:0", "a:GPU:2", Connectivity.CPU_TO_GPU, 126),
        ("a:GPU:0", "a:GPU:2", Connectivity.GPU_TO_GPU_LOCAL, 126),
        ("a:GPU:0", "b:GPU:0", Connectivity.GPU_TO_GPU_REMOTE, 25),
        ("a:GPU:0", "2001:db8::2", Connectivity.ETHERNET, 1),
    ],
)
def test_any_two_devices_have_a_link(spec, a, b, kind, gbps):
    assert spec.connectivity(a, b) is spec.connectivity(b, a) is kind
    assert float(spec.bandwidth(a, b)) == spec.bandwidth(b, a).gbps == gbps
    assert spec.bandwidth(a, b).basis == "nominal"


@pytest.mark.parametrize("name", ["a:GPU:1", "c:CPU:0", "a:TPU:0"])
def test_a_device_that_is_not_there_is_refused(spec, name):
    with pytest.raises(BadInput, match=name):
        spec.bandwidth("a", name)


def test_instance_data_and_topology_give_nominal_figures():
    others = [on_ec2("b", switches="xyw"), on_ec2("c", zone="b", switches="")]
    spec = ResourceSpec.of([on_ec2("a"), *others, on_ec2("d", "g4dn.xlarge", 0)])
    assert spec.bandwidth("a:GPU:0", "a:GPU:7").gbps == 3600
    assert [spec.bandwidth("a:GPU:0", f"{n}:GPU:0").gbps for n in "bcd"] == [3200, 100, 5]
    assert [spec.switches_between("a", n) for n in "abcd"] == [0, 3, None, 1]


def test_a_measurement_replaces_the_nominal_figure_except_for_gpus_on_efa():
    spec = ResourceSpec.of([on_ec2("a"), on_ec2("b")], [Measurement("a", "b", 38.5, 0.06)])
    measured = spec.bandwidth("a", "b")
    assert (measured.gbps, measured.basis, spec.latency_ms("a", "b")) == (38.5, "measured", 0.06)
    assert spec.bandwidth("b", "a").basis == spec.bandwidth("a:GPU:0", "b:GPU:0").basis == "nominal"


def test_nvidia_smi_beats_what_is_usual_for_the_model():
    links = parse_nvidia_smi(NVIDIA_SMI, links_of_model("H100"))
    assert (links.between(0, 1).gbps, links.between(0, 1).source) == (450, "NV4, from nvidia-smi")
    assert (links.between(1, 2).gbps, links.to_cpu(0).gbps) == (63, 252)
    assert "SYS over PCIe 3 x8" in links.between(1, 2).source
    assert parse_nvidia_smi("nvidia-smi: not found\n0, [N/A], [N/A]", GpuLinks()) == GpuLinks()


def test_the_table_shows_no_figure_that_is_only_assumed(spec):
    known, unknown = node_rows([on_ec2("p5"), spec.node_specs[0]])
    assert known == ["p5 (chief)", "p5", 8, "0-7", ":22", "3200 (EFA)", "3600", "z"]
    assert unknown == ["a", "a", 2, "0,2", None, "100", "?", None]


def test_autodists_file_reads_back(spec, tmp_path):
    (tmp_path / "again.yml").write_text(spec.to_autodist())
    again = ResourceSpec(tmp_path / "again.yml")
    assert (again.chief, again.devices) == (spec.chief, spec.devices)
    assert again.network_bandwidth == spec.network_bandwidth
    assert again.ssh_config_map["b"] == spec.ssh_config_map["b"]


def test_nodes_that_share_an_address_stay_apart(tmp_path):
    nodes = [
        Node(f"cpu-{n}", "cpu", "127.0.0.1", slots=2, alias=f"cpu-{n}", ssh_port=2200 + n)
        for n in range(3)
    ]
    spec = ResourceSpec.of([from_node(node, None) for node in nodes])
    assert (spec.chief, spec.num_cpus) == ("cpu-0", 6)
    text = spec.to_autodist("/keys/rsa")
    assert {group["key_file"] for group in yaml.safe_load(text)["ssh"].values()} == {"/keys/rsa"}
    (tmp_path / "local.yml").write_text(text)
    ports = [ssh.port for ssh in ResourceSpec(tmp_path / "local.yml").ssh_config_map.values()]
    assert ports == [2200, 2201, 2202]
