# shellcheck shell=bash
# What the scripts share. They run under bash 3.2, which macOS ships.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
# shellcheck disable=SC2034  # for the scripts that read this one
VENV=$ROOT/.venv
TOOLS=$ROOT/.tools
export PATH="$TOOLS/bin:$PATH:/usr/sbin:/sbin"
export PULUMI_SKIP_UPDATE_CHECK=true PIP_DISABLE_PIP_VERSION_CHECK=1
cd "$ROOT"

say() { printf '==> %s\n' "$*" >&2; }

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

is_root() { [ "$(id -u)" = 0 ]; }

# from_conda FOLDER PACKAGE...: installs from conda-forge into .tools/FOLDER.
from_conda() {
    local prefix=$TOOLS/$1 conda
    shift
    for conda in micromamba mamba conda; do
        have "$conda" || continue
        say "Installing $* from conda-forge"
        rm -rf "$prefix"
        mkdir -p "$TOOLS"
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@" \
            >&2 && return
        rm -rf "$prefix"
    done
    return 1
}

# link FOLDER PATTERN...: puts chosen programs of .tools/FOLDER on PATH. The whole folder must stay
# off it, because conda's packages bring a Python of their own.
link() {
    local folder=$1 pattern program
    shift
    mkdir -p "$TOOLS/bin"
    for pattern in "$@"; do
        for program in "$TOOLS/$folder"/{bin,sbin}/$pattern; do
            if [ -x "$program" ]; then ln -sf "../${program#"$TOOLS"/}" "$TOOLS/bin/"; fi
        done
    done
    hash -r
}

as_root() {
    if is_root; then
        "$@"
    elif [ -t 0 ]; then
        sudo "$@"
    else
        sudo -n "$@"
    fi
}

# from_system APT DNF BREW: installs by each manager's name for the package; "" where it has none.
from_system() {
    if [ -n "$3" ] && have brew && ! is_root; then
        say "Installing $3 with Homebrew"
        brew install "$3" >&2
    elif ! is_root && ! have sudo; then
        return 1
    elif [ -n "$1" ] && have apt-get; then
        say "Installing $1 with apt"
        if [ -z "${APT_UPDATED-}" ]; then as_root apt-get update -qq >&2 || true; fi
        APT_UPDATED=1
        # shellcheck disable=SC2086  # several names
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
            --no-install-recommends -o DPkg::Lock::Timeout=600 $1 >/dev/null
    elif [ -n "$2" ] && have dnf; then
        say "Installing $2 with dnf"
        # shellcheck disable=SC2086
        as_root dnf install -y -q $2 >&2
    else
        return 1
    fi
}
