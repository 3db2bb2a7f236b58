#!/bin/bash
# Use it in place of torchrun, wherever a scheduler stops jobs by SIGTERM or SIGUSR1. The workers then
# save for as long as they need, and it exits with 75.
#
#   ./torchrun.sh --nproc-per-node 8 -- ./train --store /shared/run
set -u

flags=()
while [ "${1?usage: torchrun.sh [FLAG...] -- COMMAND...}" != -- ]; do
    flags+=("$1")
    shift
done
shift

# As one task on each node of a SLURM job, it knows the other nodes. Flags win over these.
if [ "${SLURM_STEP_NUM_TASKS:-1}" -gt 1 ]; then
    PET_MASTER_ADDR=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | head -n 1)
    export PET_MASTER_ADDR PET_NNODES=$SLURM_STEP_NUM_TASKS PET_NODE_RANK=$SLURM_PROCID
fi

scratch=$(mktemp -d) || exit 1
trap 'rm -rf "$scratch"' EXIT

# torchrun takes 75 for a failure, ends the other workers, and exits with 1. So a file tells of it.
# shellcheck disable=SC2329 # each worker's shell calls it
worker() {
    local stopped=$1
    shift
    trap : TERM
    "$@"
    local status=$?
    [ "$status" = 75 ] || return "$status"
    touch "$stopped"
}

# A SIGTERM to every process, as from scancel, reaches torchrun too. By default it then kills its
# workers after 30 s, in the middle of their last save. This leaves the deadline to the scheduler.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-3600}"

# torchrun dies of SIGUSR1, and ends its workers on SIGTERM. So it is kept from both.
trap '' USR1
setsid torchrun "${flags[@]}" --no-python \
    bash -c "$(declare -f worker); worker \"\$@\"" worker "$scratch/stopped" "$@" &
torchrun=$!

is_stopping=
trap 'is_stopping=1' USR1 TERM HUP
# A second Ctrl-C leaves the workers to torchrun.
trap 'is_stopping=1; trap "kill $torchrun" INT' INT
while kill -0 "$torchrun" 2>/dev/null; do
    if [ -z "$is_stopping" ]; then
        wait "$torchrun"
        continue
    fi
    # Again and again, since a worker that is only starting would miss it. Each leads a process group.
    for worker in $(pgrep -P "$torchrun"); do kill -USR1 -- "-$worker" 2>/dev/null; done
    sleep 1
done
wait "$torchrun"
status=$?
[ ! -e "$scratch/stopped" ] || status=75
exit "$status"
