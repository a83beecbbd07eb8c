#!/bin/bash
# Process 1 of a host: build its disk, then idle. Every mount ends with its namespace.
# Usage: init.sh FOLDER NAME HOME_MB SHARED_FOLDER...
set -eu
folder=$1 name=$2 home_mb=$3
shift 3
root=$folder/root

read_only() {
    mount --bind "$1" "$2"
    mount -o remount,bind,ro "$2"
}

mount -t tmpfs disk "$folder"
mkdir "$folder/upper" "$folder/work" "$root"
mount -t overlay root -o "lowerdir=/,upperdir=$folder/upper,workdir=$folder/work" "$root"
for path in tmp run dev; do
    mount -t tmpfs "$path" "$root/$path"
done
for path in "$@"; do
    mkdir -p "$root$path"
    read_only "$path" "$root$path"
done
mkdir -p "$root/home/node"
if [ "$home_mb" != 0 ]; then
    mount -t tmpfs -o "size=${home_mb}m,mode=755" home "$root/home/node"
fi

# The kernel is the real machine's, so its settings are read-only and its disks are absent.
mount -t proc proc "$root/proc"
read_only "$root/proc/sys" "$root/proc/sys"
if [ -e "$root/proc/sysrq-trigger" ]; then
    read_only /dev/null "$root/proc/sysrq-trigger"
fi
mount -t sysfs -o ro sys "$root/sys"
cd "$root/dev"
chmod 755 . ../run
cp -a /dev/{null,zero,full,random,urandom,tty} .
mkdir pts shm
mount -t devpts -o newinstance,ptmxmode=666 pts pts
mount -t tmpfs shm shm
mkfifo console
ln -s console ttyS0
ln -s pts/ptmx ptmx
ln -s /proc/self/fd fd
ln -s fd/0 stdin
ln -s fd/1 stdout
ln -s fd/2 stderr

echo "$name" >/proc/sys/kernel/hostname
ip link set lo up
# With SIGCHLD ignored, the kernel reaps the orphans that process 1 adopts.
exec chroot "$root" env --ignore-signal=CHLD sleep infinity
