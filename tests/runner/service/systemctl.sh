#!/bin/bash
# Stands in for systemctl on a simulated machine: records each call, and runs the one unit.
state=$HOME/systemd
mkdir -p "$state"
echo "$*" >>"$state/calls"

setting() { sed -n "s/^$1=//p" "$state/unit"; }

case $1 in
enable) ln -sf "$2" "$state/unit" ;;
is-active) kill -0 "$(cat "$state/pid" 2>/dev/null)" 2>/dev/null ;;
restart)
    if [ -e "$state/pid" ]; then kill "$(cat "$state/pid")"; fi
    cd "$(setting WorkingDirectory)" || exit
    read -ra command <<<"$(setting Environment) $(setting ExecStart)"
    setsid env "${command[@]}" >>"$state/journal" 2>&1 </dev/null &
    echo $! >"$state/pid"
    ;;
esac
