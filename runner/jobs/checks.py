"""What a job will run, and everything that can be refused before a node is touched. Pure."""

import hashlib
import json
import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Mapping

from infra.model.errors import BadInput, suggest
from runner.domain.job import Job

_LAUNCHERS = re.compile(
    r"(\S*/)?(torchrun|deepspeed|mpirun|mpiexec|horovodrun|accelerate launch"
    r"|python[\d.]* -m (torch\.distributed\.(run|launch)|accelerate\.commands\.launch))( |$)"
)
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "poetry.lock")
_LONGEST_VALUE = 128 * 1024 - 1  # Linux's limit on one argument or variable
_SHORTEST_FINDABLE_SECRET = 8


def _words(job: Job) -> list[str]:
    if not isinstance(job.run, str):
        return job.run or []
    lexer = shlex.shlex(job.run, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words: list[str] = []
    try:
        while len(words) < 4 and (word := lexer.get_token()) is not None:
            words.append(word)
    except ValueError:
        pass  # bash will judge the rest
    return words


def command_of(job: Job) -> list[str]:
    words = _words(job)
    if not job.run or not words or not words[0]:
        raise BadInput(
            "The job has nothing to run.", "Set `run` in job.yaml, or give a command after `--`."
        )
    if job.launcher != "shell" and (found := _LAUNCHERS.match(" ".join(words[:4]))):
        raise BadInput(
            f"`{found[2]}` is a launcher itself, and `{job.launcher}` would start it once per "
            "process.",
            "Give just the script, or use `--launcher shell`, which runs the command once per "
            "node.",
        )
    script = words[0].endswith(".py") and "=" not in words[0]
    if isinstance(job.run, str):
        command = ["bash", "--norc", "-c", f"python3 {job.run.lstrip()}" if script else job.run]
    else:
        command = ["python3", *job.run] if script else list(job.run)
    for text in (*command, *(f"{name}={value}" for name, value in job.env.items())):
        if len(text.encode("utf-8", "surrogateescape")) > _LONGEST_VALUE:
            raise BadInput(
                f"{text[:30]!r}... is longer than the limit of 128 KiB.", "Put it in a file."
            )
    return command


def check_script(
    job: Job, files: Collection[str], where: str, exists: Callable[[str], bool]
) -> None:
    """`files` are those that will be sent; `exists` tells one that is only ignored."""
    words = _words(job)
    if re.fullmatch(r"python[\d.]*|bash|sh", words[0]):
        words = [word for word in words[1:] if word != "-u"] or [""]
    script = words[0]
    is_ours = script.endswith((".py", ".sh")) or script.startswith("./")
    on_path = script.endswith(".sh") and "/" not in script and script == _words(job)[0]
    if not is_ours or on_path or re.search(r"^[/~-]|[$=*?{`]", script):
        return
    path = posixpath.normpath(script)
    sent = any(path == name or path.startswith(name + "/") for name in files)
    # Setup may make it, as by cloning a repository or building a virtual environment.
    if sent or (
        job.setup and ("/" in path or path in job.setup) and not exists(path.partition("/")[0])
    ):
        return
    if exists(path):
        fix = "It is ignored or outside `workdir`: see .gitignore and .musterignore."
        raise BadInput(f"{script} would not be sent to the nodes.", fix)
    scripts = [name for name in files if name.endswith((".py", ".sh"))]
    raise BadInput(
        f"There is no {script} in {where}.", suggest(path, scripts) or "Check `workdir`."
    )


def secrets_of(job: Job, environ: Mapping[str, str]) -> dict[str, str]:
    secrets = {}
    for name in job.secrets:
        if name not in environ:
            raise BadInput(f"The secret {name} is not set here.", f"Run `export {name}=...` first.")
        secrets[name] = value = environ[name]
        if name in job.env:
            raise BadInput(f"{name} is in both `env` and `secrets`.", "Keep it in `secrets` alone.")
        if len(value) >= _SHORTEST_FINDABLE_SECRET and json.dumps(value)[1:-1] in json.dumps(
            job.given()
        ):
            raise BadInput(
                f"The value of the secret {name} is written in the job, which is recorded.",
                f"Read ${name} on the node instead.",
            )
    return secrets


def setup_of(
    job: Job, project: str, hashes: Mapping[str, str], read: Callable[[str], str]
) -> dict[str, str] | None:
    """Its stamp changes when the script does, or a file that it names, or one that those name."""
    if not job.setup:
        return None
    named: set[str] = set()
    pending = [("", job.setup)]
    while pending:
        folder, text = pending.pop()
        words = re.findall(r"[^\s'\"=;&|()<>\[\]]+", re.sub(r"(?<!\S)-[rc](?=\S)", " ", text))
        paths = {posixpath.normpath(posixpath.join(folder, word)) for word in words}
        if re.search(r"\b(uv|poetry) ", text):
            paths.add(".")
        paths |= {posixpath.normpath(f"{path}/{name}") for path in paths for name in _PROJECT_FILES}
        for path in paths & hashes.keys() - named:
            named.add(path)
            if path.endswith((".txt", ".in")):
                pending.append((posixpath.dirname(path), read(path)))
            elif path.endswith(".sh"):
                pending.append(("", read(path)))
    image = job.container.image if job.container else None
    inputs = [job.setup, job.activate, image, sorted((path, hashes[path]) for path in named)]
    return {"script": job.setup, "project": _digest(project)[:12], "stamp": _digest(inputs)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
