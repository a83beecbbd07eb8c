#!/bin/sh
# Stands in for ssh when mpirun starts its daemons: `rsh HOST COMMAND...`. The supervisors carry
# the command to that node, so nodes need no keys for each other, and the daemon is in the job's
# tree. Like ssh, it returns when the daemon has ended.
set -eu
run=${0%/*}
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
printf '%s' "$*" >"$run/spawn/$host"
mkfifo "$run/spawn/$host.over"
exec 3<>"$run/spawn/$host.over"
printf '{"event": "spawn", "host": "%s", "pid": %d}\n' "$host" "$$" >"$run/events"
read -r _ <&3
