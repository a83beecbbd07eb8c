"""Load-test a web service of yours from machines that exist only for the test.

    python examples/load_test.py https://staging.example.com/health --nodes 4
    python examples/load_test.py http://127.0.0.1:8000/ --local    # free, on this machine

Run it in a Muster project. The machines go when it ends, fails or is interrupted.
"""

import argparse
import http.client
import json
import logging
import secrets
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def generate_load(url: str, seconds: float, clients: int) -> None:
    """Runs on each node, and prints how many requests took each number of milliseconds."""
    end = time.monotonic() + seconds

    def client(_: int) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        while (started := time.monotonic()) < end:
            try:
                with urllib.request.urlopen(url, timeout=10) as reply:
                    reply.read()
                outcomes[str(round((time.monotonic() - started) * 1000))] += 1
            except (OSError, http.client.HTTPException):
                outcomes["failed"] += 1
        return outcomes

    with ThreadPoolExecutor(clients) as threads:
        print(json.dumps(sum(threads.map(client, range(clients)), Counter())))


def summary(outcomes: Counter[str], seconds: float) -> str:
    failed = outcomes.pop("failed", 0)
    times = sorted(map(int, outcomes.elements()))
    if not times:
        return f"All {failed} requests failed."
    median, slow = times[len(times) // 2], times[len(times) * 99 // 100]
    return (
        f"{len(times)} requests ({len(times) / seconds:.0f}/s), {failed} failed. "
        f"Median {median} ms, 99th percentile {slow} ms."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--clients", type=int, default=16, help="on each node")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--region", default="us-west-2")
    parser.add_argument("--local", action="store_true", help="use this machine instead of AWS")
    parser.add_argument("--on-node", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.on_node:
        generate_load(options.url, options.seconds, options.clients)
        return 0

    from runner import Cluster, MusterError  # the nodes do not have it

    logging.basicConfig(format="%(message)s")
    logging.getLogger("muster").setLevel(logging.INFO)
    pool = {"instance_type": ["c7g.large", "c6g.large"], "market": "spot-first"}
    config = {
        "backend": "local" if options.local else "aws",
        "region": options.region,
        "ttl": f"{options.seconds + 1800:.0f}s",  # in case this process is killed
        "pools": {"load": pool | {"nodes": options.nodes}},
    }
    command = ["python3", "-c", Path(__file__).read_text(), "--on-node", *sys.argv[1:]]
    try:
        with Cluster.up(f"load-{secrets.token_hex(3)}", config, ephemeral=True) as cluster:
            results = cluster.run(command, timeout=options.seconds + 60)
    except MusterError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code

    outcomes: Counter[str] = Counter()
    for result in results:
        if result.exit_code:
            print(f"{result.node.name}: {result.error or result.stderr}", file=sys.stderr)
        else:
            outcomes.update(json.loads(result.stdout))
    print(summary(outcomes, options.seconds))
    return max(result.exit_code for result in results)


if __name__ == "__main__":
    sys.exit(main())
