#!/usr/bin/env bash
# Runs `gradwire train` under torchrun, and restarts it after a host or a worker is lost.
# Run it on every host, and again when a host boots. docs/restarts.md explains it.
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=10.0.0.1 bash restart_torchrun.sh --out runs/first
set -u
export NNODES=${NNODES:?} NODE_RANK=${NODE_RANK:?}
# torchrun overwrites MASTER_ADDR and MASTER_PORT.
export HOST0_ADDR=${MASTER_ADDR:?} HOST0_PORT=${MASTER_PORT:-29500}

worker='
export RANK=$((NODE_RANK * LOCAL_WORLD_SIZE + LOCAL_RANK)) WORLD_SIZE=$((NNODES * LOCAL_WORLD_SIZE))
export MASTER_ADDR=$HOST0_ADDR MASTER_PORT=$HOST0_PORT TORCHELASTIC_USE_AGENT_STORE=False
trap : INT TERM USR1  # This shell must wait while the worker saves.
gradwire train --resume "$@"
status=$?
echo "Rank $RANK ended attempt $((TORCHELASTIC_RESTART_COUNT + 1)) with status $status." >&2
case $status in
    0) ;;
    1 | 2) kill $PPID ;;           # A failed run or a usage error would repeat, so stop torchrun.
    3) sleep 2 ;;                  # Another rank failed. If it is here, let it report first.
    *) kill -KILL -- -$BASHPID ;;  # The loaders of a killed rank 0 would keep its port.
esac
exit $status'

# A torchrun that spans hosts exits when it loses its store on host 0. So each host has a
# standalone one, and the workers meet at a store that rank 0 opens anew for each attempt.
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${NPROC_PER_NODE:-1}" \
    --max-restarts "${MAX_RESTARTS:-10}" --no-python bash -c "$worker" worker "$@"
