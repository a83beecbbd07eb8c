"""Every launcher, with its real package."""

import json
import os

import pytest

from runner import Job
from tests.e2e.drills import await_text, lines_of
from tests.examples.training import assert_loss_falls, assert_matches_reference
from tests.rig.paths import ROOT, TOOLS

pytestmark = pytest.mark.slow

AWKWARD = ["", " a  b ", "$HOME `id` $(id)", "'\"\\", ":", "${local_rank}", "{run_dir}", "-n", "\n"]
AWKWARD += ["é\U0001f600", os.fsdecode(b"\xff\xfe"), "--local_rank=9", "*"]
REPORT = """
    import json
    names = "LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MUSTER_NODE MUSTER_NODE_RANK MUSTER_NUM_NODES"
    print(json.dumps({
        "argv": sys.argv[1:],
        "values": [os.environ[f"V{n}"] for n in range(len(sys.argv) - 1)],
        "who": [os.environ[name] for name in names.split()],
        "master": [os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]],
        "own": str(Path.cwd()).startswith(str(HOME)) and str(OUT).startswith(str(HOME)),
        "hostfile": Path(os.environ["MUSTER_HOSTFILE"]).read_text(),
    }))
"""
MPICH = f"export PATH={TOOLS}/mpich/bin:$PATH LD_LIBRARY_PATH={TOOLS}/mpich/lib"


def uneven(hosts):
    hosts.hostfile.write_text(f"{hosts[0].name} slots=1\n{hosts[1].name} slots=2\n")
    return hosts


@pytest.mark.parametrize("launcher", ["env", "torchrun", "mpi", "deepspeed"])
def test_uneven_nodes_get_their_ranks_and_every_byte(launcher, loopback_hosts, drill_on):
    drill = drill_on(uneven(loopback_hosts(2)))
    env = {f"V{number}": text for number, text in enumerate(AWKWARD)}
    outcome, log = drill.run(REPORT, run=["main.py", *AWKWARD], env=env, launcher=launcher)
    assert outcome.succeeded, outcome.report() + log
    reports = [json.loads(lines_of(log, rank)[0]) for rank in range(3)]
    assert [report["who"] for report in reports] == [
        ["0", "3", "1", "node0", "0", "2"],
        ["0", "3", "2", "node1", "1", "2"],
        ["1", "3", "2", "node1", "1", "2"],
    ]
    first, second = (
        result.stdout.split()[2] for result in drill.cluster.run("echo $SSH_CONNECTION")
    )
    for report in reports:
        assert report["argv"] == report["values"] == AWKWARD
        assert report["master"] == [first, reports[0]["master"][1]]
        assert report["hostfile"] == f"{first} slots=1\n{second} slots=2\n"
        assert report["own"]


def test_a_job_may_set_the_variables_that_our_own_programs_read(drill):
    env = dict.fromkeys(("PATH", "HOME", "PYTHONHOME"), "/nowhere")
    outcome, log = drill.run(run=["/bin/sh", "-c", "echo $PATH $HOME $PYTHONHOME"], env=env)
    assert (outcome.succeeded, lines_of(log, 3)) == (True, ["/nowhere /nowhere /nowhere"])


def test_shell_runs_bash_once_per_node(drill):
    outcome, log = drill.run(run='echo "$RANK of $WORLD_SIZE" | tr a-z A-Z', launcher="shell")
    assert outcome.succeeded
    assert sorted(log.splitlines()) == ["[node0 rank 0] 0 OF 2", "[node1 rank 1] 1 OF 2"]


def test_env_gives_tensorflow_a_port_per_rank_and_jax_a_coordinator(drill):
    _, log = drill.run(run='echo "$TF_CONFIG"; echo $JAX_PROCESS_ID $JAX_COORDINATOR_ADDRESS')
    configs = [json.loads(lines_of(log, rank)[0]) for rank in range(4)]
    assert [config["task"]["index"] for config in configs] == [0, 1, 2, 3]
    workers = configs[0]["cluster"]["worker"]
    assert all(config["cluster"]["worker"] == workers for config in configs)
    assert len({int(worker.rpartition(":")[2]) for worker in workers}) == 4
    assert lines_of(log, 3)[1].split()[0] == "3"
    assert len({lines_of(log, rank)[1].split()[1] for rank in range(4)}) == 1


def test_an_mpi_rank_that_aborts_is_the_one_blamed(drill):
    script = """
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        MPI.COMM_WORLD.Abort(9) if RANK == 2 else time.sleep(100)
    """
    outcome, _ = drill.run(script, launcher="mpi")
    assert outcome.exit_code == 9, outcome.report()


def test_a_launcher_that_is_not_installed_is_named(drill):
    outcome, _ = drill.run(run=["true"], launcher="deepspeed", activate="PATH=/usr/bin:/bin")
    assert (outcome.exit_code, outcome.failure.cause) == (127, "launcher")
    assert "deepspeed" in outcome.failure.excerpt


@pytest.fixture(scope="module")
def apart():
    from tests.rig import IsolatedHosts
    from tests.rig.isolated.hosts import unavailable

    if reason := unavailable():
        pytest.skip(reason)
    with IsolatedHosts(3, slots=2) as hosts:
        yield hosts


def test_torchrun_trains_across_isolated_hosts(apart, drill_on, tmp_path):
    drill = drill_on(apart)
    handle = drill.cluster.launch(Job(nodes=2).over(Job.from_file(ROOT / "job.yaml").given()))
    assert drill.finish(handle).succeeded, handle.text()
    assert_loss_falls(handle.text())
    handle.fetch(tmp_path / "out")
    assert_matches_reference(tmp_path / "out" / "out" / "final.pt")


@pytest.mark.parametrize(("activate", "library"), [(None, "Open MPI"), (MPICH, "MPICH")])
def test_mpi_reduces_across_isolated_hosts(apart, drill_on, activate, library):
    script = """
        import socket
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        assert world.rank == RANK
        hosts = set(world.allgather(socket.gethostname()))
        print(MPI.get_vendor()[0], world.allreduce(RANK), len(hosts))
    """
    outcome, log = drill_on(apart).run(script, launcher="mpi", nodes=2, activate=activate)
    assert outcome.succeeded, outcome.report() + log
    assert [lines_of(log, rank) for rank in range(4)] == [[f"{library} 6 2"]] * 4


def test_ray_has_one_raylet_per_node_also_after_an_interrupted_launch(apart, drill_on):
    # On isolated hosts only: Ray looks for a cloud's metadata service when it starts.
    names = [node.name for node in apart]
    apart.hostfile.write_text(
        "".join(f"{n} slots={s}\n" for n, s in zip(names, (16, 4, 4), strict=True))
    )
    drill = drill_on(apart)
    script = """
        import ray
        ray.init()
        print("cluster", sum(node["Alive"] for node in ray.nodes()), ray.cluster_resources()["CPU"])
        time.sleep(float(sys.argv[1]))
    """
    keys = {
        "launcher": "ray",
        "env": {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"},
    }
    first = drill.launch(script, run=["main.py", "300"], **keys)
    await_text(first, "cluster 3 24.0")
    assert first.cancel().state == "cancelled"
    outcome, log = drill.run(script, run=["main.py", "0"], **keys)
    assert outcome.succeeded, outcome.report() + log
    assert "cluster 3 24.0" in lines_of(log, 0)
