"""Sums a vector over all MPI ranks and checks the result, then again with NCCL if there are GPUs.

Run it under any MPI: mpirun -np 4 python allreduce.py
"""

import os
import socket
import sys
import time
from array import array

from mpi4py import MPI

LENGTH = 1 << 16
WORLD = MPI.COMM_WORLD


def contribution(rank: int) -> list[float]:
    return [float((rank + 1) * (index + 1)) for index in range(LENGTH)]


def report(engine: str, total: list[float], seconds: float) -> None:
    """Whole numbers of this size add exactly, so any difference is a fault."""
    factor = WORLD.size * (WORLD.size + 1) // 2
    wrong = sum(value != factor * (index + 1) for index, value in enumerate(total))
    if wrong:
        print(f"{engine} all-reduce: {wrong} wrong values on rank {WORLD.rank}", file=sys.stderr)
        WORLD.Abort(1)
    WORLD.Barrier()
    if WORLD.rank == 0:
        print(f"{engine} all-reduce over {WORLD.size} ranks is correct ({seconds * 1000:.1f} ms)")


def reduce_with_mpi() -> None:
    values = array("d", contribution(WORLD.rank))
    WORLD.Barrier()
    start = time.perf_counter()
    WORLD.Allreduce(MPI.IN_PLACE, values, op=MPI.SUM)
    seconds = time.perf_counter() - start
    report("MPI", values.tolist(), seconds)


def gpu_count() -> int:
    if not os.path.exists("/dev/nvidiactl"):  # spares CPU machines the slow import
        return 0
    try:
        import torch
    except ImportError:
        return 0
    return torch.cuda.device_count()


def reduce_with_nccl(gpu: int) -> None:
    import torch
    import torch.distributed as dist

    host = WORLD.bcast(os.environ.get("MASTER_ADDR") or socket.gethostname())
    if WORLD.rank == 0:
        store = dist.TCPStore(host, 0, WORLD.size, is_master=True, wait_for_workers=False)
        WORLD.bcast(store.port)
    else:
        store = dist.TCPStore(host, WORLD.bcast(None), WORLD.size)
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", store=store, rank=WORLD.rank, world_size=WORLD.size)
    values = torch.tensor(contribution(WORLD.rank), dtype=torch.float64, device="cuda")
    dist.all_reduce(values.clone())  # the first call also sets up the connections
    torch.cuda.synchronize()
    start = time.perf_counter()
    dist.all_reduce(values)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    report("NCCL", values.tolist(), seconds)
    dist.destroy_process_group()


def main() -> None:
    # A process that MPI did not connect to the others would add up alone, and call it correct.
    expected = int(os.environ.get("WORLD_SIZE", WORLD.size))
    if expected != WORLD.size:
        sys.exit(
            f"{expected} processes were started, but MPI sees {WORLD.size}. "
            "Start them with the mpirun of the MPI library that mpi4py loads."
        )
    print(f"rank {WORLD.rank} of {WORLD.size} on {MPI.Get_processor_name()}", flush=True)
    reduce_with_mpi()
    local_rank = int(os.environ.get("LOCAL_RANK", WORLD.Split_type(MPI.COMM_TYPE_SHARED).rank))
    gpus = gpu_count()
    if WORLD.allreduce(local_rank < gpus, op=MPI.LAND):
        reduce_with_nccl(local_rank)
    elif gpus and WORLD.rank == 0:
        print("NCCL all-reduce skipped: it needs a GPU for every rank")


if __name__ == "__main__":
    main()
