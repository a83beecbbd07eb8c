#!/bin/bash
# Stands in for a command: record the call, then run the test's script for it, if there is one.
name=${0##*/}
printf -v call '%s\037' "$name" "$@"
printf '%s\036' "$call" >>/var/lib/rig/calls
if [ -f "/var/lib/rig/stand-ins/$name" ]; then
    exec bash "/var/lib/rig/stand-ins/$name" "$@"
fi
