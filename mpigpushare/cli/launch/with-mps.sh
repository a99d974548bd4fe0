#!/usr/bin/env bash
# Run a command under a private MPS daemon, stop the daemon, and exit with the command's status.
#
#   with-mps.sh mpiexec -n 4 python script.py     around the launcher, on one node
#   srun with-mps.sh python script.py             around each rank: a node's ranks share one daemon
#
# It needs no privilege and changes no setting of the card.
set -euo pipefail

# Site: a local directory with a short name, because the daemon's sockets go there.
base=${MPS_TMPDIR:-/tmp}
# Site: how many seconds the daemon may take to start, and to quit.
patience=${MPS_TIMEOUT:-30}

say() { echo "with-mps.sh: $*" >&2; }
die() { say "$@"; exit 1; }
control() { timeout -k 1 "$patience" nvidia-cuda-mps-control <<<"$1" >/dev/null 2>&1; }

# Wait until a child has gone, or fail at the deadline.
# shellcheck disable=SC2317,SC2329 # Reached through the trap.
gone_by() {
    while kill -0 "$1" 2>/dev/null; do
        ((SECONDS < $2)) || return 1
        sleep 0.05
    done
}

start_daemon() {
    mkdir "$CUDA_MPS_PIPE_DIRECTORY" "$CUDA_MPS_LOG_DIRECTORY"
    # The parent-death signal covers the one case that no trap does: SIGKILL to this script.
    local tether=(setpriv --pdeathsig TERM)
    "${tether[@]}" true 2>/dev/null || tether=(env)
    "${tether[@]}" nvidia-cuda-mps-control -f </dev/null >"$dir/log/daemon.log" 2>&1 &
    daemon=$!
    until control get_server_list; do
        if ! kill -0 "$daemon" 2>/dev/null || ((SECONDS > patience)); then
            cat "$dir"/log/*.log >&2
            die "the MPS daemon did not start"
        fi
        sleep 0.05
    done
    : >"$dir/ready"
}

# shellcheck disable=SC2317,SC2329 # Reached through the trap.
stop_daemon() {
    local status=$? servers=()
    set +e
    trap '' HUP INT TERM
    # The other ranks hold this lock while they run. After a failure they may be waiting for this
    # rank, and the launcher ends them only once it has exited: so wait for them only on success.
    if ((status == 0)); then
        exec {lock}<"$dir/ready"
        flock --exclusive "$lock"
    else
        patience=$((patience < 5 ? patience : 5))
    fi
    rm -f "$dir/ready"
    if [[ $daemon ]] && kill -0 "$daemon" 2>/dev/null; then
        local deadline=$((SECONDS + patience + 1))
        control quit
        if ! gone_by "$daemon" "$deadline"; then
            say "the MPS daemon did not quit; ending it"
            read -ra servers 2>/dev/null <"/proc/$daemon/task/$daemon/children"
            kill -TERM "$daemon" "${servers[@]}" 2>/dev/null
            gone_by "$daemon" $((SECONDS + 2)) || kill -KILL "$daemon" "${servers[@]}" 2>/dev/null
            gone_by "$daemon" $((SECONDS + 2))
        fi
    fi
    rm -rf "$dir"
    exit "$status"
}

# Take a share in the daemon that another rank of this node has started.
join_daemon() {
    { exec {lock}<"$dir/ready"; } 2>/dev/null || return 1
    flock --shared "$lock"
    [[ $dir/ready -ef /dev/fd/$lock ]] && return
    exec {lock}<&- # It stopped meanwhile.
    return 1
}

(($#)) || { say "usage: with-mps.sh COMMAND [ARGUMENT...]"; exit 2; }
command -v nvidia-cuda-mps-control >/dev/null ||
    die "nvidia-cuda-mps-control is not on PATH; it comes with the NVIDIA driver's compute utilities"
[[ -d $base && -w $base ]] || die "cannot write to $base; set MPS_TMPDIR to a local directory"

# Ranks of one launch that are on one node and see the same GPUs arrive at the same name.
parent() { echo "$PPID $(cut -d ' ' -f 22 "/proc/$PPID/stat")"; } # The launcher's process on this node.
if [[ ${OMPI_COMM_WORLD_LOCAL_RANK-}${MPI_LOCALRANKID-} ]]; then
    launch=$(parent)
elif [[ ${PALS_LOCAL_SIZE-} ]]; then
    launch=${PALS_APID:-$(parent)}
elif [[ ${SLURM_STEP_ID-} ]]; then
    launch="${SLURM_JOB_ID-} $SLURM_STEP_ID"
else
    launch="$$ $RANDOM$RANDOM"
fi
# CUDA_VISIBLE_DEVICES counts only the GPUs that a device cgroup allows, so each rank may call its own 0.
# nvidia-smi lists those by UUID.
allowed=$(nvidia-smi -L 2>/dev/null </dev/null) || true
SECONDS=0
dir=$base/mps-$(sha256sum <<<"$UID $(uname -n) $launch $allowed ${CUDA_VISIBLE_DEVICES-all}" | cut -c 1-16)
export CUDA_MPS_PIPE_DIRECTORY=$dir/pipe CUDA_MPS_LOG_DIRECTORY=$dir/log

daemon=
while :; do
    if mkdir -m 700 "$dir" 2>/dev/null; then
        trap stop_daemon EXIT
        trap 'exit 129' HUP
        trap 'exit 130' INT
        trap 'exit 143' TERM
        start_daemon
        break
    fi
    [[ ! -L $dir && (-O $dir || ! -e $dir) ]] || die "$dir belongs to somebody else"
    join_daemon && break
    ((SECONDS <= patience)) || die "no MPS daemon came up in $dir"
    sleep 0.05
done

# The daemon renumbers the GPUs that it was given from 0, so the old numbers would now be wrong.
[[ -z ${CUDA_VISIBLE_DEVICES-} ]] || unset CUDA_VISIBLE_DEVICES

# In the background, so that signals can be passed on; that alone would cost it stdin and SIGINT.
(
    trap - INT QUIT
    [[ -z ${lock-} ]] || exec {lock}<&-
    exec "$@"
) <&0 &
child=$!
for signal in HUP INT TERM USR1 USR2; do
    # shellcheck disable=SC2064 # Each trap keeps its own signal.
    trap "interrupted=1; kill -$signal $child 2>/dev/null || true" "$signal"
done
interrupted=1
while ((interrupted)); do
    interrupted=0 status=0
    wait "$child" || status=$?
done
exit "$status"
