#!/usr/bin/env bash
# Runs `gradwire train` under torchrun, and starts it again after a host or a worker is lost.
# Run it on every host, and again when a host boots. docs/restarts.md explains it.
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=10.0.0.1 bash restart_torchrun.sh --out runs/first
set -u
: "${NNODES:?}" "${NODE_RANK:?}" "${MASTER_ADDR:?}" "${MASTER_PORT:=29500}" "${NPROC_PER_NODE:=1}"
: "${MAX_RESTARTS:=20}" "${WAIT_SECONDS:=900}"

# torchrun exits with 1 for every failure, so each worker writes its own status to a file.
# Status 3 only says that another rank failed. The pause lets that rank write its status
# before torchrun stops it.
STATUSES=$(mktemp) || exit 1
export STATUSES
worker='trap : INT TERM USR1
echo started >>"$STATUSES"
gradwire train --resume "$@"
status=$?
echo $status >>"$STATUSES"
[ $status != 3 ] || sleep 2
exit $status'

trap 'rm -f "$STATUSES"' EXIT
trap 'kill $! 2>/dev/null; wait; exit 130' INT
trap 'kill $! 2>/dev/null; wait; exit 143' TERM

for ((restarts = 0; ; restarts++)); do
    : >"$STATUSES"
    SECONDS=0
    # Fixed node ranks keep rank 0, which reads and writes the checkpoint, on host 0.
    torchrun --nnodes "$NNODES" --node-rank "$NODE_RANK" --nproc-per-node "$NPROC_PER_NODE" \
        --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
        --rdzv-conf "timeout=$WAIT_SECONDS" --no-python bash -c "$worker" worker "$@" &
    wait $! && exit 0

    # A usage error (2) or a failed run (1) would happen again.
    grep -qx 2 "$STATUSES" && exit 2
    grep -qx 1 "$STATUSES" && exit 1
    if [ ! -s "$STATUSES" ] && ((SECONDS >= WAIT_SECONDS)); then
        echo "Giving up: the hosts did not all arrive within $WAIT_SECONDS s." >&2
        exit 3
    fi
    if ((restarts >= MAX_RESTARTS)); then
        echo "Giving up after $restarts restarts." >&2
        exit 3
    fi
    echo "Restart $((restarts + 1)) of $MAX_RESTARTS." >&2
done
