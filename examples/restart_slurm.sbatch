#!/usr/bin/env bash
# Runs `gradwire train` under Slurm, and requeues the job after a node or a worker is lost.
# Every node must see the folder in --out. docs/restarts.md explains it.
#
#   sbatch --nodes 2 restart_slurm.sbatch --out /shared/runs/first
#
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120
set -u
: "${MAX_RESTARTS:=10}"

# srun exits with the highest status of its tasks, and 3 only says that another rank failed.
# So a usage error (2) and a failed run (1), which would happen again, become 202 and 201.
task='trap : TERM USR1
gradwire train --resume "$@"
status=$?
case $status in 1 | 2) exit $((200 + status)) ;; esac
exit $status'

# A node that shuts down sends SIGTERM to this script too, and the job must still be requeued.
trap : TERM
# --wait ends a frozen task, once another has exited.
srun --wait=30 bash -c "$task" task "$@"
status=$?
case $status in
    0) exit 0 ;;
    201 | 202) exit $((status - 200)) ;;
esac

if ((${SLURM_RESTART_COUNT:-0} >= MAX_RESTARTS)); then
    echo "Giving up after ${SLURM_RESTART_COUNT:-0} restarts." >&2
    exit 3
fi
# A job that was cancelled, or that Slurm has requeued already, is no longer running.
if [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
