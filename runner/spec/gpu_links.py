"""Nominal speeds of the GPU links inside a node, from `nvidia-smi` or from the GPU's model."""

import re

from runner.domain.hardware import Bandwidth, GpuLinks, pcie

NVIDIA_SMI_QUERIES = (
    "nvidia-smi topo -m",
    "nvidia-smi nvlink --status",
    "nvidia-smi --query-gpu=index,pcie.link.gen.max,pcie.link.width.max --format=csv,noheader",
)

# EC2's name for a GPU → its PCIe generation, and its Gbit/s through NVSwitch where it has that.
_MODELS = {
    "V100": (3, None),  # pairs differ, so only the node can tell
    "T4": (3, None),
    "T4g": (3, None),
    "A10G": (4, None),
    "L4": (4, None),
    "L40S": (4, None),
    "A100": (4, 2400.0),
    "H100": (5, 3600.0),
    "H200": (5, 3600.0),
    "B200": (5, 7200.0),
    "B300": (5, 7200.0),
}


def links_of_model(model: str) -> GpuLinks:
    if model not in _MODELS:
        return GpuLinks()
    generation, nvswitch = _MODELS[model]
    source = f"usual for {model}"
    peer = Bandwidth(nvswitch, f"NVSwitch, {source}") if nvswitch else None
    return GpuLinks(pcie(generation, 16, source), peer)


def parse_nvidia_smi(text: str, known: GpuLinks) -> GpuLinks:
    """`known`, refined by the answers to `NVIDIA_SMI_QUERIES`. Any of them may be missing."""
    paths: dict[tuple[int, int], str] = {}
    buses: dict[int, Bandwidth] = {}
    speeds: dict[int, float] = {}
    columns: list[int] = []
    gpu = None
    for line in re.sub(r"\x1b\[[\d;]*m", "", text).splitlines():
        words = line.split()
        if match := re.match(r"GPU (\d+):", line):
            gpu = int(match[1])
        elif (match := re.match(r"\s*Link \d+: (\d+(?:\.\d+)?) GB/s", line)) and gpu is not None:
            speeds[gpu] = max(speeds.get(gpu, 0.0), float(match[1]) * 8)
        elif match := re.fullmatch(r"(\d+), ([1-6]), (\d+)", line.strip()):
            buses[int(match[1])] = pcie(int(match[2]), int(match[3]), "from nvidia-smi")
        elif words and re.fullmatch(r"GPU\d+", words[0]):
            if "X" in words:
                row = zip(columns, words[1:], strict=False)
                paths |= {(int(words[0][3:]), column): path for column, path in row}
            else:
                columns = [int(word[3:]) for word in words if re.fullmatch(r"GPU\d+", word)]
    return GpuLinks(known.usual_bus, known.usual_peer, buses, paths, speeds)
