#!/usr/bin/env bash
# Make the runs behind docs/performance.md on a machine with one GPU, and print the steps.
#
#   scripts/measure.sh FOLDER [RANKS...] [PART...] [-- FLAG...]
#
# RANKS are 4, 2 and 8 unless given. A PART narrows the runs; of each kind, all are made unless one is named:
#   where   sliced, mps, numpy
#   what    calls (repeated calls), steps (of collectives), messages (halo steps), comm (steps through Comm),
#           kernel (--wait kernel under MPS), peers (those of calls that need their own launch),
#           nodes (an allreduce on two hosts on loopback, of two ranks each)
# All steps and kernel are timed on 4 ranks, and NumPy arrays on one host on 2.
# Each FLAG goes to every run, after its own. A launch is ended after MEASURE_TIMEOUT seconds, by default 120.
#
#   scripts/measure.sh runs steps mps -- --steps repeated,new-length --sizes 4K
#
# Optional peers: NCCL_LIB is a libnccl that lets ranks share a GPU. CUDA_MPIRUN and UCC_MPIRUN are commands
# that stand for the mpirun of a CUDA-aware Open MPI, with its own collectives and with UCC.
set -uo pipefail
arguments=("$@")
folder=${1:?usage: measure.sh FOLDER [RANKS...] [PART...] [-- FLAG...]}
shift
counts=() where="" what=""
while (($#)) && [[ $1 != -- ]]; do
    case $1 in
    [1-9] | [1-9][0-9]) counts+=("$1") ;;
    sliced | mps | numpy) where+=" $1" ;;
    calls | steps | messages | comm | kernel | peers | nodes) what+=" $1" ;;
    *) echo "measure.sh: $1 is neither a number of ranks nor a part" >&2 && exit 2 ;;
    esac
    shift
done
flags=("${@:2}")
((${#counts[@]})) || counts=(4 2 8)
parts="${where:- sliced mps numpy}${what:- calls steps messages comm kernel peers nodes} "
launch=$(dirname "$0")/../launch
mpirun=$launch/mpirun.sh
bench=("${PYTHON:-python}" -m mpigpushare bench)
nccl=(--nccl "${NCCL_LIB:-libnccl.so.2}")
peers_only=(--variants none --extras none)
symm="symm-one-shot,symm-two-shot"
mkdir -p "$folder"

wanted() { [[ $parts == *" $1 "* ]]; }

# run NAME MPIRUN FLAG...: one launch, on $ranks ranks. The Groups' timeout ends a stuck call; `timeout` is for peers.
run() {
    local name=$folder/$placement-$ranks-$1 mpirun=$2 start=$SECONDS outcome=finished
    shift 2
    [[ $mpirun ]] || return 0
    timeout -k 5 "${MEASURE_TIMEOUT:-120}" "$mpirun" -n "$ranks" "${bench[@]}" --time 0.05 --timeout 20 "$@" "${flags[@]}" \
        --json "$name.json" >"$name.txt" 2>&1 || outcome=FAILED
    echo "measure.sh: $name.txt: $outcome in $((SECONDS - start)) s" >&2
}

# Repeated calls and steps, in one launch, beside the peers that can share it.
ours() {
    local names=() chosen=() variants=all peers=staged,nccl
    ((ranks == 4)) || variants=ordinary,plan
    [[ $ranks == 4 || $placement == mps ]] || peers=staged # time-sliced, NCCL takes milliseconds
    wanted calls && names+=(calls) chosen+=(--variants "$variants")
    wanted steps && ((ranks == 4)) && names+=(steps) chosen+=(--steps collectives)
    ((${#names[@]})) || return 0
    run "$(IFS=- && echo "${names[*]}")" "$mpirun" "${chosen[@]}" --peers "$peers" "${nccl[@]}"
}

# The steps of messages and of Comm. A step is compared within its own run, so those that have a CUDA-aware MPI
# among their peers are timed again under that MPI.
point_to_point() {
    ((ranks == 4)) || return 0
    local sizes=(--sizes "4K,256K,16M") aware=(--peers mpi --cuda-aware --label UCX) peers=staged
    [[ $placement == mps ]] && peers=staged,nccl
    if wanted messages; then
        run messages "$mpirun" "${sizes[@]}" --steps messages --peers $peers "${nccl[@]}"
        run messages-ucx "${CUDA_MPIRUN-}" "${sizes[@]}" --steps halo,halo-temporary,halo-plan "${aware[@]}"
    fi
    if wanted comm; then
        run comm "$mpirun" "${sizes[@]}" --steps comm --peers staged
        run comm-ucx "${CUDA_MPIRUN-}" "${sizes[@]}" --steps direct-halo,comm-transpose "${aware[@]}"
    fi
}

# nodes FLAG...: two hosts on loopback.
nodes() {
    local ranks=4
    wanted nodes && [[ " ${counts[*]} " == *" 4 "* ]] || return 0
    run nodes "$(dirname "$0")/two-hosts.sh" --steps repeated --sizes 256K,16M --time 0.25 --label loopback "$@"
}

sliced() {
    local placement=sliced ranks alone=(--modes alone --extras copy)
    nodes --peers staged,two-level
    for ranks in "${counts[@]}"; do
        ours
        point_to_point
        wanted peers && run ucc "${UCC_MPIRUN-}" "${peers_only[@]}" --peers mpi --cuda-aware --label UCC
        ((ranks == 4)) || continue
        wanted calls && run all "$mpirun" "${alone[@]}" --collectives all --sizes 16M,256M --variants ordinary \
            --peers none --label all
        wanted peers && run ucx "${CUDA_MPIRUN-}" "${peers_only[@]}" --modes alone --collectives all \
            --sizes 4K,256K,16M --peers mpi --cuda-aware --label UCX
        # PyTorch is slow to start, so the element types share a launch with its symmetric memory.
        local variants=none dtypes=float32 peers=none
        wanted calls && variants=plan dtypes=float32,float16,bfloat16,float64,int32
        wanted peers && peers=$symm
        [[ $variants$peers == nonenone ]] ||
            run torch "$mpirun" "${alone[@]}" --library torch --variants $variants --dtypes $dtypes --peers $peers
    done
}

# These runs share one daemon. A peer that hangs is killed, which can spoil the server, so peers come last.
mps() {
    local placement=mps ranks kernel=(--wait kernel --variants "ordinary,plan" --extras copy)
    for ranks in "${counts[@]}"; do
        ours
    done
    nodes --peers staged,two-level
    for ranks in "${counts[@]}"; do
        point_to_point
        if wanted kernel && ((ranks == 4)); then
            local peers=nccl
            wanted peers && peers=$symm
            run kernel "$mpirun" "${kernel[@]}" --peers $peers "${nccl[@]}"
        elif wanted peers; then
            run symm "$mpirun" "${peers_only[@]}" --peers $symm
        fi
        wanted peers || continue
        run ucc "${UCC_MPIRUN-}" "${peers_only[@]}" --peers mpi --cuda-aware --label UCC
        ((ranks == 4)) || continue
        NCCL_SYM_NOWIN_ENABLE=1 run nowin "$mpirun" "${peers_only[@]}" --sizes 4K,256K --label nowin \
            --peers nccl "${nccl[@]}"
        run ucx "${CUDA_MPIRUN-}" "${peers_only[@]}" --modes alone --sizes 4K,256K,16M \
            --peers mpi --cuda-aware --label UCX
    done
}

numpy() {
    local placement=host ranks=2 host=(--library numpy --peers mpi)
    wanted calls && run calls "$mpirun" "${host[@]}" --sizes 4K,256K,64M --time 0.3
    wanted steps && run steps "$mpirun" "${host[@]}" --sizes 8K --steps "repeated,new-length,same-counts,new-counts"
    nodes "${host[@]}"
}

if [[ ${MEASURE_UNDER_MPS-} ]]; then
    mps
    exit 0
fi
wanted numpy && numpy
wanted sliced && sliced
wanted mps && MEASURE_UNDER_MPS=1 "$launch/with-mps.sh" "$BASH" "$0" "${arguments[@]}"
"${bench[@]}" --report "$folder"/*.json >"$folder/report.md" || exit
awk '/^#/ { shown = /^## / || /^### Steps/ } /^- `/ { next } shown' "$folder/report.md"
