#!/usr/bin/env bash
# Make the runs behind docs/performance.md on a machine with one GPU, and print the targets.
#
#   scripts/measure.sh FOLDER [RANKS...]
#
# Optional peers: NCCL_LIB is a libnccl that lets ranks share a GPU. CUDA_MPIRUN and UCC_MPIRUN are commands
# that stand for the mpirun of a CUDA-aware Open MPI, with its own collectives and with UCC.
set -uo pipefail
folder=${1:?usage: measure.sh FOLDER [RANKS...]}
shift
(($#)) || set -- 4 2 8
launch=$(dirname "$0")/../launch
bench=("${PYTHON:-python}" -m mpigpushare bench --time 0.05)
peers_only=(--variants none --extras none)
mkdir -p "$folder"

# run NAME MPIRUN ARGUMENT...: one launch, on $ranks ranks, under MPS if $mps has the wrapper.
run() {
    local name=$folder/$placement-$ranks-$1 mpirun=$2
    shift 2
    [[ $mpirun ]] || return 0
    "${mps[@]}" timeout -k 5 120 "$mpirun" -n "$ranks" "${bench[@]}" "$@" --json "$name.json" >"$name.txt" 2>&1 ||
        echo "measure.sh: $name failed; see $name.txt" >&2
}

for ranks in "$@"; do
    for placement in sliced mps; do
        mps=()
        [[ $placement == sliced ]] || mps=("$launch/with-mps.sh")
        variants=ordinary,plan
        ((ranks != 4)) || variants=all
        run ours "$launch/mpirun.sh" --variants "$variants" --peers staged,nccl --nccl "${NCCL_LIB:-libnccl.so.2}"
        run ucc "${UCC_MPIRUN-}" "${peers_only[@]}" --peers mpi --cuda-aware --label UCC
        if [[ $placement == mps ]] && ((ranks < 8)); then
            run symm "$launch/mpirun.sh" "${peers_only[@]}" --peers symm-one-shot,symm-two-shot
        elif [[ $placement == mps ]]; then # with so many ranks on a GPU, two-shot never finishes at 16 MiB
            run symm "$launch/mpirun.sh" "${peers_only[@]}" --peers symm-one-shot
            run symm-two "$launch/mpirun.sh" "${peers_only[@]}" --peers symm-two-shot --sizes 4K,256K
        fi
        ((ranks == 4)) || continue
        if [[ $placement == mps ]]; then
            NCCL_SYM_NOWIN_ENABLE=1 run nowin "$launch/mpirun.sh" "${peers_only[@]}" --sizes 4K,256K --label nowin \
                --peers nccl --nccl "${NCCL_LIB:-libnccl.so.2}"
            run ucx "${CUDA_MPIRUN-}" "${peers_only[@]}" --modes alone --sizes 4K,256K,16M \
                --peers mpi --cuda-aware --label UCX
            continue
        fi
        alone=(--modes alone --peers none --extras copy)
        run symm "$launch/mpirun.sh" "${peers_only[@]}" --modes alone --peers symm-one-shot,symm-two-shot
        run ucx "${CUDA_MPIRUN-}" "${peers_only[@]}" --modes alone --collectives all --sizes 4K,256K,16M \
            --peers mpi --cuda-aware --label UCX
        run all "$launch/mpirun.sh" "${alone[@]}" --collectives all --sizes 16M,256M --variants ordinary --label all
        run types "$launch/mpirun.sh" "${alone[@]}" --sizes 256M --variants plan --library torch --label types \
            --dtypes float32,float16,bfloat16,float64,int32
    done
done
placement=host ranks=2 mps=()
run numpy "$launch/mpirun.sh" --library numpy --sizes 4K,256K,64M --peers mpi --time 0.3
"${bench[@]}" --report "$folder"/*.json | sed -n '/^## Targets/,$p'
