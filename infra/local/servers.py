"""Lists, adds and removes a local stack's nodes. Threads and processes may call at once."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from infra.local.processes import stop_nodes
from infra.local.record import StackRecord, load, locked, node_folder, save
from infra.local.starting import start_stopped
from infra.model.errors import BadInput, ClusterError, suggest


@dataclass(frozen=True)
class Server:
    """A local node's running SSH server."""

    name: str
    pool: str
    port: int
    host_key: str
    """The public key, as a line of `known_hosts` has it after the host's name."""
    home: Path


def ensure_running(directory: Path) -> list[Server]:
    """The nodes by pool and then age, after starting any whose server is not running."""
    with _explained(directory), locked(directory) as record:
        start_stopped(directory, record)
    return [
        Server(
            each.name, each.pool, each.port, each.host_key, node_folder(directory, each) / "home"
        )
        for each in record.members
    ]


def sizes(directory: Path) -> dict[str, int]:
    record = load(directory)
    return {pool: record.size(pool) for pool in record.pools}


def resize(directory: Path, pool: str, count: int) -> None:
    """Adds nodes under new names, or removes the newest. Returns when that is done."""
    with changing(directory) as record:
        bounds = record.pools.get(pool)
        if bounds is None:
            raise BadInput(
                f"Stack '{record.stack}' has no pool '{pool}'.", suggest(pool, record.pools)
            )
        if not bounds.min_nodes <= count <= bounds.max_nodes:
            raise BadInput(
                f"Pool '{pool}' may have {bounds.min_nodes} to {bounds.max_nodes} nodes, "
                f"not {count}.",
                f"Change its `min_nodes` or `max_nodes`, and run `pulumi up -s {record.stack}`.",
            )
        record.resize(pool, count)


def remove(directory: Path, name: str) -> None:
    """Removes one node, leaving its pool smaller. A node that is already gone is no error."""
    with changing(directory) as record:
        record.members = [node for node in record.members if node.name != name]


@contextmanager
def changing(directory: Path) -> Iterator[StackRecord]:
    """Lets the block edit the record, then makes the servers match it."""
    with _explained(directory):
        with locked(directory) as record:
            yield record
            save(directory, record)
            start_stopped(directory, record)
            staying = {node_folder(directory, node) for node in record.members}
            leaving = [folder for folder in node_folders(directory) if folder not in staying]
        # Jobs may take a minute to stop, and the other nodes stay usable meanwhile.
        if leaving:
            stop_nodes(leaving)
        for folder in leaving:
            delete_folder(folder)


def node_folders(directory: Path) -> list[Path]:
    """Includes those of nodes whose removal was interrupted."""
    return [folder for folder in (directory / "nodes").glob("*") if folder.is_dir()]


def delete_folder(folder: Path) -> None:
    """Jobs may leave read-only folders, and another caller may be deleting the same one."""
    for parent, names, _ in os.walk(folder):
        for child in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _explained(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClusterError(
            f"Cannot update the local stack in {directory}: {error}.",
            "Check the folder's permissions and free space.",
        ) from None
