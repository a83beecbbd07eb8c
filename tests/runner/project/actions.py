"""Runs a workflow job's shell steps as GitHub's runner does, in a rig `Project`.

Steps that use an action are passed over: the test stands in for them with a folder, a Pulumi on
PATH and fake credentials.
"""

import json
import os
import re
import tempfile
from pathlib import Path

import yaml

from tests.rig.paths import ROOT

# `make test` installs the `muster` package. This also finds it in an environment made before it.
CHECKOUT_ON_PATH = {"PYTHONPATH": str(ROOT)}
# Knowing its account, the AWS provider reads a bucket's tags from a host named ACCOUNT.ENDPOINT.
BUCKETS_ON_LOOPBACK = {
    "aws:skipCredentialsValidation": True,
    "aws:skipRequestingAccountId": True,
    "aws:httpProxy": "http://127.0.0.1:9",
}


def lend_this_muster(checkout, python):
    """In place of an install script that would run pip."""
    (checkout / ".github" / "muster-install.sh").write_text(
        "mkdir -p .venv/bin\n"
        f"printf '#!/bin/sh\\nexec \"%s\" -m muster \"$@\"\\n' '{python}' >.venv/bin/muster\n"
        "chmod +x .venv/bin/muster\n"
    )


class ActionsJob:
    def __init__(self, project, checkout, file, job, variables=None, env=None, **pull_request):
        workflow = yaml.safe_load((checkout / ".github" / "workflows" / file).read_text())
        self._project, self._job = project, workflow["jobs"][job]
        self._cwd = checkout / workflow["defaults"]["run"]["working-directory"]
        self.temp = Path(tempfile.mkdtemp(dir=project.folder))
        self.artifact = self.temp / "muster-run"
        self._context = {
            "github.head_ref": pull_request.get("branch", ""),
            "github.event.pull_request.title": pull_request.get("title", ""),
            "toJSON(github.event.pull_request.labels.*.name)": json.dumps(
                pull_request.get("labels", [])
            ),
        }
        self._variables = variables or {}
        declared = workflow.get("env", {}) | self._job.get("env", {})
        self.env = {
            "PULUMI_BACKEND_URL": None,
            "PULUMI_CONFIG_PASSPHRASE": None,
            "PATH": project.env["PATH"],
            "MUSTER_HOME": self.temp / "muster-home",
            "RUNNER_TEMP": self.temp,
            "GITHUB_WORKSPACE": checkout,
            "GITHUB_PATH": self.temp / "path",
            "GITHUB_STEP_SUMMARY": self.temp / "summary",
            **(env or {}),
            **{name: self._filled(text) for name, text in declared.items()},
        }
        self.steps = {step["name"]: step for step in self._job["steps"] if "run" in step}
        self.results = {}

    def _filled(self, text):
        def value(found):
            if variable := re.fullmatch(r"vars\.(\w+)(?: \|\| '(.*)')?", found[1]):
                return self._variables.get(variable[1]) or variable[2] or ""
            return self._context[found[1]]

        return re.sub(r"\$\{\{ (.*?) \}\}", value, text)

    def _command(self, name):
        script, added = self.temp / f"{name}.sh", self.temp / "path"
        script.write_text(self.steps[name]["run"])
        folders = added.read_text().splitlines() if added.exists() else []
        env = self.env | {"PATH": os.pathsep.join([*folders, self.env["PATH"]])}
        argv = ["bash", "--noprofile", "--norc", "-eo", "pipefail", script]
        return argv, {"env": env, "cwd": self._cwd}

    def spawn(self, name):
        argv, options = self._command(name)
        return self._project.spawn(*argv, **options)

    def run(self, *names, check=True):
        """The named steps, or all. After a failure, only those marked `always()`."""
        for name in names or self.steps:
            condition = self.steps[name].get("if")
            assert condition in (None, "always()")
            if condition or not any(each.returncode for each in self.results.values()):
                argv, options = self._command(name)
                self.results[name] = self._project.run(*argv, check=check, **options)
        return self

    @property
    def summary(self):
        return (self.temp / "summary").read_text()
