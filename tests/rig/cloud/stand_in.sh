#!/bin/bash
# Stands in for what shares a folder over NFS. The nodes have one disk, so a link can be the mount.
name=${0##*/} last=${*: -1}
if [ "$name" = sudo ]; then exec "${@:2}"; fi
echo "$name $*" >>"$MUSTER_BOOT_DIR/stood-in"
if [ -e "$MUSTER_BOOT_DIR/broken-$name" ]; then
    cat "$MUSTER_BOOT_DIR/broken-$name" >&2
    exit 32
fi
case $name in
systemctl) [ "$*" = "start nfs-server" ] ;;
mount) source=${*: -2:1} && rmdir "$last" && ln -s "${source#*:}" "$last" ;;
umount) rm "$last" && mkdir "$last" ;;
esac
