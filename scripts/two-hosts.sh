#!/usr/bin/env bash
# launch/mpirun.sh, with the ranks split between two hosts on this machine, which talk by TCP on loopback.
# Under Open MPI it needs the right to make a UTS namespace.
#
#   scripts/two-hosts.sh -n 4 python script.py
set -euo pipefail
[[ ${1-} == -n && ${2-} =~ ^[0-9]*[02468]$ ]] || { echo "usage: two-hosts.sh -n EVEN COMMAND [ARGUMENT...]" >&2; exit 2; }
ranks=$2 each=$(($2 / 2)) root=$(cd "$(dirname "$0")/.." && pwd)
shift 2

open_mpi() {
    options=(--host "localhost:$each,node1:$each" --map-by slot)
    options+=(--mca pml ob1 --mca btl "self,$3,tcp" --mca btl_tcp_if_include lo)
    options+=("$1" plm "$2" "$1" "plm_$2_agent" "$root/tests/support/local-rsh.sh" "$1" "plm_$2_no_tree_spawn" 1)
}
case $(MPI4PY_RC_INITIALIZE=0 "${PYTHON:-python}" -c 'from mpi4py import MPI; print(*MPI.get_vendor())') in
"Open MPI (4,"*) open_mpi --mca rsh vader ;;
"Open MPI"*) open_mpi --prtemca ssh sm ;;
*) options=(-launcher fork -hosts "127.0.0.11:$each,127.0.0.12:$each") ;;
esac
exec "$root/launch/mpirun.sh" -n "$ranks" "${options[@]}" "$@"
