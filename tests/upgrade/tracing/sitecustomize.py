"""A record of where each Python process finds Muster, appended to the file `UPGRADE_TRACE`."""

import json
import os
import sys


class Tracer:
    """An import finder that finds nothing. It writes at once, since Pulumi kills its providers."""

    def __init__(self, file):
        self.file, self.seen = file, set()

    def find_spec(self, name, path=None, target=None):
        package, _, module = name.partition(".")
        if module and package in ("infra", "muster", "runner") and package not in self.seen:
            self.seen.add(package)
            with open(self.file, "a") as file:
                file.write(json.dumps([sys.orig_argv, os.path.realpath(path[0])]) + "\n")


sys.meta_path.insert(0, Tracer(os.environ["UPGRADE_TRACE"]))
