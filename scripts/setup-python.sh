#!/usr/bin/env bash
# Usage: setup-python.sh REQUIREMENTS
# Makes .venv hold a CPU build of torch and that file's packages. PYTHON picks the interpreter.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"

TORCH=torch==2.13.0
requirements=$1
stamp=$VENV/.installed-$requirements

pip_install() { "$VENV/bin/python" -m pip --quiet install --no-compile "$@"; }

find_python() {
    local name
    for name in python3 python3.13 python3.12 python3.11 "$TOOLS/python/bin/python3"; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null &&
            "$name" -c 'import ensurepip' 2>/dev/null; then
            python=$name
            return
        fi
    done
    return 1
}

create_environment() {
    if [ -n "${PYTHON-}" ]; then
        python=$PYTHON
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            fail "PYTHON is '$python', which is not Python 3.11 or later."
    else
        find_python ||
            { from_conda python python=3.12 && find_python; } ||
            { from_system python3-venv python3.12 python@3.12 && find_python; } ||
            fail "Muster needs Python 3.11 or later, with its venv module." \
                "Install it, or name one: make PYTHON=/path/to/python3 setup"
    fi
    say "Creating .venv with $("$python" --version)"
    "$python" -m venv --clear "$VENV"
}

# PyPI's build for Linux brings several GB of CUDA libraries, so it is the last resort.
install_torch() {
    say "Installing $TORCH"
    pip_install --no-index --no-deps "$TORCH" 2>/dev/null && return
    if [ "$(uname)" = Linux ]; then
        pip_install --no-deps --index-url https://download.pytorch.org/whl/cpu "$TORCH" && return
        say "PyTorch's CPU index did not answer; taking the larger build from PyPI"
    fi
    pip_install --no-deps "$TORCH"
}

# pip would use one core, and a third of its work would be AWS services that Muster never imports.
compile_packages() {
    local unused='/pulumi_aws/(?!(autoscaling|config|ec2|iam|kms|s3|scheduler|ssm|vpc)/)[^/]+/'
    say "Compiling them"
    # Some packages ship files for another version of Python, which fail.
    "$VENV/bin/python" -W ignore -m compileall -qq -j 0 -x "$unused" "$VENV"/lib/python*/site-packages ||
        true
}

# The folder is part of it because an editable install names its source by path.
wanted=$({ echo "$ROOT $TORCH" && cat pyproject.toml requirements.txt "$requirements"; } | cksum)

if ! [ -x "$VENV/bin/python" ] || [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    # pip's first line names its interpreter, so this also fails once the folder has moved.
    "$VENV/bin/pip" --version >/dev/null 2>&1 || create_environment
    install_torch
    say "Installing $requirements"
    DS_BUILD_OPS=0 pip_install "$TORCH" -r "$requirements"
    compile_packages
    echo "$wanted" >"$stamp"
fi

# pip does not compile an editable project, and PYTHONDONTWRITEBYTECODE may stop imports doing so.
"$VENV/bin/python" -m compileall -qq infra muster runner || true
