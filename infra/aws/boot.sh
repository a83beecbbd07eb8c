#!/bin/bash
# Prepares a node or the gateway, once, as root. It ends by leaving `ready` or `failed`.
# The settings are assigned above this text, and none of them is secret.
: "${SSH_USER:?}" "${SSH_PORT:?}" "${AUTHORIZED_KEYS:?}" "${FSTAB_LINES=}" "${BOOT_COMMANDS=}"
: "${IDLE_PROGRAM=}" "${IDLE_ARGUMENTS=}" "${WANTS_NFS=}"

set -euo pipefail
umask 022
export PATH="/usr/local/sbin:/usr/sbin:/sbin:$PATH" HOME=/root DEBIAN_FRONTEND=noninteractive

STATE=/var/lib/muster
step="starting"

leave_marker() {
    printf '%s\n' "$2" >"$STATE/marker.part"
    mv "$STATE/marker.part" "$STATE/$1"
}

on_exit() {
    local status=$?
    if [ ! -e "$STATE/ready" ]; then
        echo "muster: $step failed with exit status $status"
        leave_marker failed "$step failed with exit status $status"
    fi
}

begin() {
    step=$1
    echo "muster: $(date -u +%FT%TZ) $step"
}

has() { command -v "$1" >/dev/null; }

retry() {
    local pause
    for pause in 2 5 15; do
        "$@" && return
        sleep "$pause"
    done
    "$@"
}

# Takes the package's name on Debian and Ubuntu, then on Amazon Linux.
install_package() {
    if has apt-get; then
        # Unattended upgrades hold the lock during a first boot.
        retry apt-get -q -o DPkg::Lock::Timeout=600 update
        retry apt-get -qy -o DPkg::Lock::Timeout=600 install "$1"
    else
        retry yum -qy install "$2"
    fi
}

# cloud-init prints the key only after this script ends, and EC2 keeps only recent output.
print_host_key() {
    [ -s /etc/ssh/ssh_host_ed25519_key.pub ] ||
        ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
    cat >"$STATE/print-host-key" <<'END'
#!/bin/sh
printf '\n%s\n%s\n%s\n' '-----BEGIN SSH HOST KEY KEYS-----' \
    "$(cat /etc/ssh/ssh_host_ed25519_key.pub)" '-----END SSH HOST KEY KEYS-----' >>/dev/console
END
    sh "$STATE/print-host-key"
}

repeat_host_key() {
    mkdir -p /etc/systemd/system
    cat >/etc/systemd/system/muster-host-key.service <<END
[Unit]
Description=Print the SSH host key to the console
[Service]
Type=oneshot
ExecStart=/bin/sh $STATE/print-host-key
END
    cat >/etc/systemd/system/muster-host-key.timer <<'END'
[Timer]
OnActiveSec=30
OnUnitActiveSec=120
AccuracySec=5
[Install]
WantedBy=timers.target
END
    systemctl daemon-reload
    systemctl enable --now muster-host-key.timer
}

# Before SSH opens, since a login keeps the limits that it began with.
raise_limits() {
    mkdir -p /etc/security/limits.d
    local who
    for who in '*' root; do
        printf '%s - memlock unlimited\n%s - nofile 1048576\n' "$who" "$who"
    done >/etc/security/limits.d/zz-muster.conf
}

prepare_user() {
    if ! id "$SSH_USER" >/dev/null 2>&1; then
        # `*` matches no password, while useradd's default would lock out keys as well.
        useradd --create-home --shell /bin/bash --password '*' "$SSH_USER"
        mkdir -p /etc/sudoers.d
        echo "$SSH_USER ALL=(ALL) NOPASSWD:ALL" >/etc/sudoers.d/muster
        chmod 440 /etc/sudoers.d/muster
    fi
    if getent group docker >/dev/null; then usermod -aG docker "$SSH_USER"; fi
    # Otherwise logind deletes a running job's shared memory at the last logout.
    mkdir -p /var/lib/systemd/linger
    touch "/var/lib/systemd/linger/$SSH_USER"
    if has loginctl; then loginctl enable-linger "$SSH_USER" || true; fi

    local folder
    folder="$(getent passwd "$SSH_USER" | cut -d: -f6)/.ssh"
    mkdir -p "$folder"
    # Ours go first: sshd takes the first match, and cloud-init's for root refuses every command.
    { printf '%s\n' "$AUTHORIZED_KEYS" && { cat "$folder/authorized_keys" 2>/dev/null || true; }; } \
        >"$folder/authorized_keys.part"
    chmod 700 "$folder"
    chmod 600 "$folder/authorized_keys.part"
    chown "$SSH_USER:" "$folder" "$folder/authorized_keys.part"
    mv "$folder/authorized_keys.part" "$folder/authorized_keys"
}

configure_sshd() {
    local file=/etc/ssh/sshd_config
    # At the top, because the first value wins and not every image reads sshd_config.d.
    {
        printf '%s\n' "Port $SSH_PORT" 'MaxStartups 100:30:400' 'MaxSessions 100' \
            'ClientAliveInterval 60' 'PasswordAuthentication no'
        sed '/^Port /d' "$file"
    } >"$file.part"
    mkdir -p /run/sshd
    sshd -t -f "$file.part"
    cat "$file.part" >"$file"
    rm "$file.part"
    # Recent Ubuntu listens through a socket unit, which is generated from that file.
    systemctl daemon-reload
    if systemctl is-active --quiet ssh.socket; then systemctl restart ssh.socket; fi
    systemctl restart ssh || systemctl restart sshd
}

# Before mounts and boot commands, so that a node on which they fail or hang still leaves.
watch_for_idleness() {
    printf '%s' "$IDLE_PROGRAM" >"$STATE/idle.py"
    cat >/etc/systemd/system/muster-idle.service <<END
[Unit]
Description=Remove this node from its pool once it is idle
StartLimitIntervalSec=0
[Service]
User=$SSH_USER
ExecStart=$(command -v python3) -I $STATE/idle.py $IDLE_ARGUMENTS
Restart=on-failure
RestartSec=10
[Install]
WantedBy=multi-user.target
END
    systemctl daemon-reload
    systemctl enable --now muster-idle.service
}

# Only disks of instance storage that hold nothing at all.
blank_instance_disks() {
    local name model
    lsblk -dnpo NAME,MODEL | while read -r name model; do
        if [[ $model == *"Instance Storage"* ]] && ! blkid -p "$name" >/dev/null; then
            echo "$name"
        fi
    done
}

prepare_scratch() {
    local root=/opt/dlami/nvme disks device
    # Deep Learning AMIs claim the disks themselves, in a service that may still be running.
    if [ -e /etc/systemd/system/dlami-nvme.service ]; then
        systemctl start dlami-nvme.service || true
    fi
    if ! mountpoint -q "$root"; then
        mapfile -t disks < <(blank_instance_disks)
        [ "${#disks[@]}" -gt 0 ] || return 0
        root=/mnt/instance-storage device=${disks[0]}
        if [ "${#disks[@]}" -gt 1 ]; then
            has mdadm || install_package mdadm mdadm
            device=/dev/md/muster
            mdadm --create "$device" --run --level=0 --raid-devices="${#disks[@]}" "${disks[@]}"
        fi
        mkfs.ext4 -q -m 0 -E nodiscard -L muster-scratch "$device"
        mkdir -p "$root"
        mount -o noatime "$device" "$root"
        echo "LABEL=muster-scratch $root ext4 noatime,nofail 0 0" >>/etc/fstab
    fi
    mkdir -p "$root/muster"
    chown "$SSH_USER:" "$root/muster"
    ln -sfn "$root/muster" "$STATE/scratch"
}

install_mountpoint() {
    local arch package=/var/tmp/mount-s3.deb
    arch=$(uname -m)
    if has apt-get; then
        retry curl -fsSL -o "$package" \
            "https://s3.amazonaws.com/mountpoint-s3-release/latest/${arch/aarch64/arm64}/mount-s3.deb"
    fi
    install_package "$package" mount-s3
}

mount_all() {
    local line path kind
    while IFS= read -r -u 3 line; do
        [ -n "$line" ] || continue
        IFS=' ' read -r _ path kind _ <<<"$line"
        path=${path//\\040/ }
        path=${path//\\134/\\}
        begin "mounting $path"
        case $kind in
        nfs4) has mount.nfs4 || install_package nfs-common nfs-utils ;;
        lustre) has mount.lustre || install_package "lustre-client-modules-$(uname -r)" lustre-client ;;
        mount-s3) has mount-s3 || install_mountpoint ;;
        esac
        mkdir -p "$path"
        printf '%s\n' "$line" >>/etc/fstab
        retry mount "$path"
    done 3<<<"$FSTAB_LINES"
}

# After `ready`, so that no job waits for it but one that shares its folder, which takes this lock.
# apt gets lists of its own, and other callers wait for its lock, so that no `setup` fails for it.
install_nfs() {
    if has exportfs && has mount.nfs4; then return; fi
    if has apt-get; then
        local apt=(apt-get -qy -o "Dir::State::Lists=$STATE/apt" -o "Dir::Cache=$STATE/apt")
        mkdir -p "$STATE/apt/partial" "$STATE/apt/archives/partial"
        retry "${apt[@]}" update
        retry "${apt[@]}" --no-install-recommends install nfs-kernel-server
    else
        retry yum -qy install nfs-utils
    fi
}

prepare_job_folders() {
    mkdir -p "$STATE/runs"
    chown "$SSH_USER:" "$STATE/runs"
    if [ -d /etc/apt/apt.conf.d ]; then
        echo 'DPkg::Lock::Timeout "600";' >/etc/apt/apt.conf.d/90muster
    fi
}

run_boot_commands() {
    printf '%s\n' "$BOOT_COMMANDS" >"$STATE/boot-commands"
    (cd /root && bash -e "$STATE/boot-commands" </dev/null)
}

mkdir -p "$STATE"
chmod 755 "$STATE"
rm -f "$STATE/ready" "$STATE/failed"
exec >>"$STATE/boot.log" 2>&1
trap on_exit EXIT

begin "printing the host key"
print_host_key
begin "setting up SSH"
raise_limits
prepare_user
configure_sshd
begin "starting the host key's timer"
repeat_host_key
begin "installing python3"
has python3 || install_package python3 python3
if [ -n "$IDLE_PROGRAM" ]; then
    begin "starting the idle watcher"
    watch_for_idleness
fi
begin "preparing instance storage"
prepare_scratch
prepare_job_folders
mount_all
if [ -n "$BOOT_COMMANDS" ]; then
    begin "the pool's boot commands"
    run_boot_commands
fi
begin "ready"
exec 9>>"$STATE/nfs.lock"
flock 9
leave_marker ready "$(date -u +%FT%TZ)"
if [ -n "$WANTS_NFS" ]; then
    begin "installing NFS"
    install_nfs || echo "muster: NFS could not be installed; the first job to need it tries again"
fi
