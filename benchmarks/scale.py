"""256 nodes under a low open-file limit, and what ten times the nodes or the log costs."""

from benchmarks.commands import log_lines
from benchmarks.harness import Words, measure, run, run_chosen
from benchmarks.servers import Servers

FEW_FILES = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]


def _growth(what: str, small: Words, large: Words, lines: tuple[int, int]) -> None:
    before, after = measure(small, lines[0]), measure(large, lines[1])
    print(what)
    labels = (("time", "s"), ("the runner's memory", "MB"), ("the runner's CPU", "s"))
    for (label, unit), was, now in zip(labels, before, after, strict=True):
        print(f"  {now / was:.1f} x {label}: {was:.1f} {unit}, then {now:.1f} {unit}", flush=True)


def many_nodes() -> None:
    with Servers(256) as hosts:

        def launch(nodes: int) -> Words:
            return [*FEW_FILES, *hosts.launch("shell", f"--nodes={nodes}", "echo", "here")]

        run(hosts.launch("shell", "true"))  # a node's first launch also compiles the supervisor
        _growth("Launch on 25 and on 250 nodes", launch(25), launch(250), (25, 250))
        direct = measure(launch(256), 256)
        gateway = hosts.add_gateway()
        through = measure(launch(256), 256)
        print("Launch on 256 nodes with 1,024 open files")
        print(f"  directly: {direct.seconds:.1f} s, {direct.peak_mb:.0f} MB")
        print(
            f"  through one gateway: {through.seconds:.1f} s, {through.peak_mb:.0f} MB, "
            f"{gateway.connections()} login there"
        )


def long_logs() -> None:
    with Servers(8) as hosts:
        run(hosts.launch("shell", "true"))
        small, large = (hosts.launch("shell", "--run", log_lines(n)) for n in (125_000, 1_250_000))
        _growth("Launch with 1 and 10 million lines", small, large, (10**6, 10**7))


if __name__ == "__main__":
    run_chosen(many_nodes, long_logs)
