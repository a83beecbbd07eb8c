#!/bin/sh
# What mpirun starts for each rank: it chooses Open MPI's network, and becomes the rank shim.
#
# Open MPI tries every interface, and hangs on a bridge that leads to no other node. It also
# refuses an include list beside an exclude list, so ours is set only where the user has neither.
# That is known only here: `activate` has run, and mpirun has passed on the first node's variables.

has_own_list() {
    [ -z "${OMPI_MCA_btl_tcp_if_include-}${OMPI_MCA_btl_tcp_if_exclude-}" ] || return 0
    mpirun=$(command -v mpirun)
    grep -Eqs '^[[:space:]]*btl_tcp_if_(in|ex)clude[[:space:]]*=' \
        "${HOME-}/.openmpi/mca-params.conf" \
        "${mpirun%/*}/../etc/openmpi-mca-params.conf" \
        "${mpirun%/*}/../../etc/openmpi/openmpi-mca-params.conf"
}

if has_own_list; then
    :
elif [ -n "${MUSTER_INTERFACE-}" ]; then
    export OMPI_MCA_btl_tcp_if_include="$MUSTER_INTERFACE"
else
    export OMPI_MCA_btl_tcp_if_exclude=lo,docker0
fi
cd "$MUSTER_WORK_DIR" && exec "$MUSTER_PYTHON" -I -S "${0%/*}/rank.py" "$MUSTER_RUN_DIR"
