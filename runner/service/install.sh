#!/bin/bash
# `install.sh UNPACKED VERSION REGION CREATION_ID`, as the SSH user of the gateway or the head.
# The running service is touched only at the end, once its successor has passed a check.
set -euo pipefail
umask 022
unpacked=$1 version=$2 region=$3 creation_id=$4

# Not in the home directory, which may be shared, or mounted after systemd has read its units.
BASE=${MUSTER_BOOT_DIR:-/var/lib/muster}/service
UNIT=muster-controller.service
release=$BASE/code-$version
libraries=$BASE/python-$(sha256sum <"$unpacked/requirements.txt" | cut -c1-16)

has() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi
}

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

find_python() {
    local name
    for name in python3 python3.14 python3.13 python3.12 python3.11; do
        # Debian and Ubuntu ship `ensurepip` apart, and a virtual environment needs it.
        if is_recent "$name" && "$name" -c 'import ensurepip' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    return 1
}

install_python() {
    if has apt-get; then
        local package=python3.11-venv
        local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qy -o DPkg::Lock::Timeout=600)
        if is_recent python3; then package=python3-venv; fi
        as_root "${apt[@]}" update || true
        as_root "${apt[@]}" install "$package"
    else
        as_root yum -qy install python3.11
    fi
}

install_libraries() {
    local python
    find_python >/dev/null || install_python || true
    if ! python=$(find_python); then
        echo "It needs Python 3.11 or later, with venv, and its package manager gave none."
        exit 1
    fi
    rm -rf "$libraries"
    "$python" -m venv "$libraries"
    "$libraries/bin/python" -m pip install --quiet --disable-pip-version-check --no-cache-dir \
        --only-binary :all: --requirement "$unpacked/requirements.txt"
    touch "$libraries/complete"
}

unit_text() {
    cat <<END
[Unit]
Description=Muster's controller
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0
[Service]
User=$(id -un)
WorkingDirectory=$release
Environment=MUSTER_HOME=$BASE/state
ExecStart=$libraries/bin/python -m runner.service $region $creation_id
Restart=always
RestartSec=5
LimitNOFILE=65536
[Install]
WantedBy=multi-user.target
END
}

if ! systemctl show --property=Version >/dev/null; then
    echo "It needs systemd."
    exit 1
fi
[ -w "$BASE" ] || as_root install -d -o "$(id -un)" "$BASE"
exec 9>>"$BASE/lock" </dev/null
flock 9

# `current` moves last, so an installation that was cut short is done again.
if [ "$(readlink "$BASE/current")" = "$release" ] && systemctl is-active --quiet "$UNIT"; then
    exit 0
fi

[ -e "$libraries/complete" ] || install_libraries
if [ ! -d "$release" ]; then
    rm -rf "$release.part"
    cp -r "$unpacked" "$release.part"
    mv "$release.part" "$release"
fi
(cd "$release" && "$libraries/bin/python" -m runner.service --check "$region" "$creation_id")

unit_text >"$BASE/unit.part"
mv "$BASE/unit.part" "$BASE/$UNIT"
as_root systemctl enable "$BASE/$UNIT"
as_root systemctl daemon-reload
as_root systemctl restart "$UNIT" 9>&-
# This link also tells the machine never to remove itself as idle.
ln -sfn "$release" "$BASE/current"

for old in "$BASE"/code-* "$BASE"/python-*; do
    if [ "$old" != "$release" ] && [ "$old" != "$libraries" ]; then rm -rf "$old"; fi
done
