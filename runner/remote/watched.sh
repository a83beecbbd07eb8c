# shellcheck shell=bash disable=SC2013,SC2086,SC2154
# Runs `muster_command`, a function that the runner defines first, as it does `muster_token`.
#
# Without a terminal, sshd leaves a command running when its channel closes. So a watcher waits
# for the end of standard input, and then ends everything that the command started. Bash 3.2.

# Prints "pid:parent:session" for each live process, and "pid:marked" for those with our token.
muster_table() {
  if [ -r /proc/self/stat ]; then
    for file in /proc/[0-9]*/stat; do
      read -r line <"$file" || continue
      set -- ${line##*) }
      [ "$1" = Z ] || echo "${line%% *}:$2:$4"
    done
    for file in $(grep -lsaF "MUSTER_EXEC=$muster_token" /proc/[0-9]*/environ); do
      echo "${file//[!0-9]/}:marked"
    done
  else
    ps -axEww -o pid=,ppid=,pgid=,command= | while read -r pid parent group rest; do
      echo "$pid:$parent:$group"
      case $rest in *"MUSTER_EXEC=$muster_token"*) echo "$pid:marked" ;; esac
    done
  fi
}

# Sets `victims`. `ours` lasts between calls, since a process that loses its parent is still ours.
muster_find() {
  parents=() victims=
  for row in $(muster_table); do
    pid=${row%%:*} row=${row#*:}
    parent=${row%%:*} session=${row#*:}
    [ "$parent" = marked ] || parents[pid]=$parent
    if [ "$parent" = marked ] || [ "$session" = $$ ]; then ours[pid]=1; fi
  done
  for pid in "${!parents[@]}"; do
    above=$pid found=
    while [ "$above" -gt 1 ] && [ "$above" != "$watcher" ]; do
      [ -z "${ours[above]}" ] || found=1
      above=${parents[above]:-0}
    done
    if [ "$found" ] && [ "$above" != "$watcher" ] && [ "$pid" != $$ ]; then
      ours[pid]=1 victims="$victims $pid"
    fi
  done
}

muster_watch() {
  read -r _
  trap '' TERM
  watcher=$(exec sh -c 'echo $PPID')
  ours[$$]=1 SECONDS=0
  muster_find
  kill -TERM $victims
  while muster_find && [ "$victims" ] && [ $SECONDS -lt 30 ]; do
    [ $SECONDS -lt 3 ] || kill -KILL $victims
    sleep 0.1
  done
}

# Output passes through here so that this shell, and with it the watcher, outlives all who write.
muster_relay() {
  trap '' TERM PIPE
  # Most commands leave a stream unused, and then need no `cat`. Older bash mangles some bytes.
  if [ "${BASH_VERSINFO[0]}" -ge 5 ]; then
    LC_ALL=C IFS= read -r -d '' -n 1 first || return 0
    if [ "$first" ]; then printf %s "$first"; else printf '\0'; fi || return
  fi
  cat
}

echo "$muster_token"
echo "$muster_token" >&2
exec 3<&0 4>&2 </dev/null 2>/dev/null
muster_watch <&3 >/dev/null 4>&- &
muster_watcher=$!
# Where bash has this, a relay needs no process of its own.
shopt -s lastpipe
exec 3<&-
{
  (
    shopt -u lastpipe 2>/dev/null
    export MUSTER_EXEC=$muster_token && muster_command
  ) 2>&1 >&3 3>&- 4>&- | muster_relay >&4
  muster_statuses=("${PIPESTATUS[@]}")
  # A relay fails only when the runner has gone, and then the watcher must not be dismissed.
  [ "${muster_statuses[1]}" = 0 ] || kill -USR1 $$
  exit "${muster_statuses[0]}"
} 3>&1 | muster_relay
muster_statuses=("${PIPESTATUS[@]}")
[ "${muster_statuses[1]}" != 0 ] || kill -TERM "$muster_watcher"
wait "$muster_watcher"
exit "${muster_statuses[0]}"
