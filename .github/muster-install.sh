#!/usr/bin/env bash
# The workflows run this in the Pulumi project's folder. It must leave Muster in .venv.
# On `local` the job runs in .venv too, so this also installs what the examples need.
set -euo pipefail

make setup
