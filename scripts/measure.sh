#!/usr/bin/env bash
# Make the runs behind docs/performance.md, on 4 ranks of a machine with one GPU, and hold them against the targets.
#
#   scripts/measure.sh FOLDER [PART...]
#
# A PART narrows the runs; of each kind, all are made unless one is named:
#   where   sliced, mps
#   what    steps, hosts (two, on loopback), programs, peers (another MPI), calls (the other runs of `bench`)
# A launch is ended after MEASURE_TIMEOUT seconds, by default 120. The status is 1 if one fails, or a target is missed.
#
# Optional peers: NCCL_LIB is a libnccl that lets ranks share a GPU. CUDA_MPIRUN and UCC_MPIRUN are commands
# that stand for the mpirun of a CUDA-aware Open MPI, with its own collectives and with UCC.
set -uo pipefail
mkdir -p -- "${1:?usage: measure.sh FOLDER [PART...]}" || exit
folder=$(realpath -- "$1") script=$(realpath -- "$0")
shift
where="" what=""
for part in "$@"; do
    case $part in
    sliced | mps) where+=" $part" ;;
    steps | hosts | programs | peers | calls) what+=" $part" ;;
    *) echo "measure.sh: there is no part $part" >&2 && exit 2 ;;
    esac
done
parts="${where:- sliced mps}${what:- steps hosts programs peers calls} "
cd "$(dirname "$script")/.." || exit
python=${PYTHON:-python} mpirun=launch/mpirun.sh status=0
nccl=(--nccl "${NCCL_LIB:-libnccl.so.2}")
out_of_place=(--modes after-kernel --sizes "4K,16M,256M" --variants "ordinary,plan" --extras none)

wanted() { [[ $parts == *" $1 "* ]]; }

# run NAME COMMAND...: the Groups' timeout ends a stuck call; `timeout` is for peers.
run() {
    local output=$folder/$placement-$1.txt start=$SECONDS outcome=finished
    shift
    timeout -k 5 "${MEASURE_TIMEOUT:-120}" "$@" >"$output" 2>&1 || outcome="exit status $?" status=1
    echo "measure.sh: $output: $outcome in $((SECONDS - start)) s" >&2
}

# steps NAME MPIRUN ARGUMENT...
steps() {
    [[ $2 ]] || return 0
    run "steps-$1" "$2" -n 4 "$python" -m benchmarks.steps "${@:3}" --json "$folder/$placement-steps-$1.json"
}

# calls NAME MPIRUN FLAG...: `bench` gives no spread, so it is launched three times.
calls() {
    [[ $2 ]] || return 0
    for turn in 1 2 3; do
        run "calls-$1-$turn" "$2" -n 4 "$python" -m mpigpushare bench --time 0.05 --timeout 20 "${@:3}" \
            --json "$folder/$placement-calls-$1-$turn.json"
    done
}

# in_either FLAG...: the runs of either placement. Time-sliced, NCCL is too slow to be timed beside every step.
in_either() {
    wanted steps && steps all $mpirun "$@"
    wanted steps && steps large $mpirun compute plan new-result temporary --sizes 256M "$@"
    wanted hosts && steps hosts scripts/two-hosts.sh kept --sizes 256K,16M --time 0.25
    wanted programs && run solver $mpirun -n 4 "$python" -m benchmarks.solver
    wanted programs && run jax $mpirun -n 4 "$python" -m benchmarks.jax_scan
    wanted peers || return 0
    steps ucx "${CUDA_MPIRUN-}" halo halo-temporary halo-requests halo-plan direct-halo direct-persistent --cuda-aware
    calls ucc "${UCC_MPIRUN-}" "${out_of_place[@]}" --peers mpi --cuda-aware
}

sliced() {
    local placement=sliced every=(--collectives all --modes alone --variants ordinary)
    in_either
    wanted steps && steps nccl $mpirun kept huge "${nccl[@]}"
    wanted programs && run sharing "$python" -m benchmarks.sharing
    wanted calls || return 0
    calls large $mpirun "${every[@]}" --sizes 256M --peers none --extras copy
    calls ucx "${CUDA_MPIRUN-}" "${every[@]}" --sizes 16M --peers mpi --cuda-aware --extras none
}

# These runs share one daemon. A peer that hangs is killed, which can spoil the server, so peers come last.
mps() {
    local placement=mps
    in_either "${nccl[@]}"
    wanted calls || return 0
    calls symm $mpirun "${out_of_place[@]}" --peers symm-one-shot,symm-two-shot
}

if [[ ${MEASURE_UNDER_MPS-} ]]; then
    mps
    exit "$status"
fi
wanted sliced && sliced
if wanted mps; then
    MEASURE_UNDER_MPS=1 launch/with-mps.sh "$BASH" "$script" "$folder" "$@" || status=1
fi
shopt -s nullglob
runs=("$folder"/*-steps-*.json)
((${#runs[@]} == 0)) || "$python" -m benchmarks.report "${runs[@]}" || status=1
exit "$status"
