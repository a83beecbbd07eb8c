"""Imports a Ray file's setup commands, file mounts and container. Nothing here runs them."""

import re
import shlex
from collections.abc import Mapping

from runner.formats.credentials import is_secret_file
from runner.formats.draft import HOLDS_CREDENTIAL, Draft
from runner.formats.fields import Field

_INSTALL_RAY = "command -v ray || pip install 'ray[default]'"
_STARTS_RAY = "not run: the `ray` launcher starts Ray for each job. Move any other step to `setup`"
_SYNC = "each `launch` sends the working folder and `files` as they are then"
_LEFT_BEHIND = {
    "head_start_ray_commands": _STARTS_RAY,
    "worker_start_ray_commands": _STARTS_RAY,
    "cluster_synced_files": "nothing is copied from the head to workers; use `files` or `mounts`",
    "file_mounts_sync_continuously": _SYNC,
    "rsync_exclude": _SYNC,
    "rsync_filter": _SYNC,
}
# Anything but a plain program with its arguments could change or end the shell that runs it.
_NOT_PLAIN = re.compile(
    r"[;&|\n]|\\$|^(?:\w+=|(?:cd|pushd|export|unset|source|\.|set|exit|exec|ulimit|umask|conda)\s)"
)


def convert(draft: Draft, pools: Mapping[str, Field], user: str) -> None:
    """`pools` has each pool's entry in `available_node_types`."""
    root, head = draft.reader.root, draft.config["head"]
    _container(draft, pools)
    own = {}
    for name, settings in pools.items():
        first = _commands(draft, _overridden(settings, root, "initialization_commands"))
        # `boot` is root's, and Ray runs these as the user, who has sudo.
        draft.pools[name]["boot"] = [f"su - {user} -c {shlex.quote(each)}" for each in first]
        if name == head:
            own[name] = _commands(draft, root["head_setup_commands"])
        else:
            own[name] = _commands(draft, _overridden(settings, root, "worker_setup_commands"))
    shared = _commands(draft, root["setup_commands"])
    if not root["setup_commands"].present and not draft.job.get("container"):
        root["setup_commands"].note("not set, so `setup` installs Ray, as Ray's default does")
        shared = [_INSTALL_RAY]
    draft.job["setup"] = _script(shared, own)
    if draft.job["setup"]:
        draft.reader.note(
            "run before a node's first job rather than at boot, and jobs read no ~/.bashrc: put "
            "`conda activate` and exports in `job_defaults.activate`",
            "Setup commands",
        )
    if head in own and own[head] and draft.pools[head]["max_nodes"] > 1:
        root["head_setup_commands"].note("run on every node of the head's pool")
    _files(draft, root["file_mounts"])
    root.skip(_LEFT_BEHIND)


def harmless(draft: Draft, field: Field) -> str:
    """The field's text, unless it may hold a credential."""
    if draft.credentials.are_in(field.text()):
        field.note(HOLDS_CREDENTIAL)
        return ""
    return field.text()


def _overridden(settings: Field, root: Field, key: str) -> Field:
    return settings[key] if settings[key].present else root[key]


def _commands(draft: Draft, field: Field) -> list[str]:
    for item in field.items():
        if re.search(r"<[A-Z][A-Z_ :-]+>|<(?i:your|todo)[^<>]*>", item.text()):
            item.note("seems to hold a placeholder; put the real value in")
    return list(filter(None, (harmless(draft, item) for item in field.items())))


def _script(shared: list[str], own: Mapping[str, list[str]]) -> list[str]:
    """Ray runs each command in a shell of its own, in the home folder."""
    lines = [_in_own_shell(command) for command in shared]
    for pool, commands in own.items():
        if commands:
            # A node is named after its pool, a hyphen and its instance.
            lines += [f'if [ "${{MUSTER_NODE%-*}}" = {pool} ]; then']
            lines += [*(f"  {_in_own_shell(command)}" for command in commands), "fi"]
    return ["cd ~", *lines] if lines else []


def _in_own_shell(command: str) -> str:
    if not _NOT_PLAIN.search(command) and not command.startswith("#"):
        return command
    if re.search(r"[#\n]|\\$", command):
        return f"( set +e +o pipefail\n{command}\n\n)"
    return f"( set +e +o pipefail; {command} )" if re.search(r"[;|]", command) else f"( {command} )"


def _container(draft: Draft, pools: Mapping[str, Field]) -> None:
    """A job has one container for all of its nodes, so the workers' wins."""
    docker, head = draft.reader.root["docker"], draft.config["head"]
    workers = [settings["docker"] for name, settings in pools.items() if name != head]
    images = [
        own["worker_image"] or own["image"] or docker["worker_image"] or docker["image"]
        for own in workers
    ]
    images = list(filter(None, [*images, docker["head_image"] or docker["image"]]))
    if not images:
        if docker:
            docker.note("names no image, so jobs run outside any container")
        return
    image = images[0].word()
    for each in (*images, docker["image"], docker["worker_image"]):
        if each.word() not in ("", image):
            each.note("left out, since a job has one container image for all of its nodes")
    options = [*docker["run_options"].items(), *docker["worker_run_options"].items()]
    options += workers[0]["worker_run_options"].items() if workers else []
    draft.set_container(images[0], image, [(option, option.text()) for option in options])
    docker.skip(
        {
            "container_name": "each job has a container of its own",
            "pull_before_run": "an image is pulled when a node lacks it",
            "head_run_options": "left out, since all nodes share the container's arguments",
        }
    )


def _files(draft: Draft, mounts: Field) -> None:
    for mount in mounts.entries():
        local = mount.word()
        if is_secret_file(local) or is_secret_file(mount.key):
            mount.note(HOLDS_CREDENTIAL)
        elif local:
            if re.search(r"<[^<>]+>|/path/(?:to|on)\b", local):
                mount.note("carried over, but looks like a placeholder; put the real value in")
            draft.job.setdefault("files", {})[mount.key] = local
            if not mount.key.startswith(("/", "~")):
                mount.note("a relative path starts from the job's folder, not from the home folder")
