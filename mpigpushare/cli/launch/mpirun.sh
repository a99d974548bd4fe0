#!/usr/bin/env bash
# mpiexec, chosen to fit the MPI that mpi4py loads (Open MPI or MPICH), with settings that let
# several ranks share a GPU and a few cores. The arguments are mpiexec's own:
#
#   mpirun.sh -n 4 python script.py
set -euo pipefail

# Site: load modules here, or name the environment's interpreter.
python=${PYTHON:-python}

die() { echo "mpirun.sh: $*" >&2; exit 1; }
(($#)) || { echo "usage: mpirun.sh -n RANKS [MPIEXEC OPTION...] COMMAND [ARGUMENT...]" >&2; exit 2; }

vendor=$(MPI4PY_RC_INITIALIZE=0 "$python" -c 'from mpi4py import MPI; print(MPI.get_vendor()[0])') ||
    die "$python cannot load mpi4py and an MPI; activate your environment, or set PYTHON"
# A bare `python` in the command, and the launcher of an MPI wheel, come from the same environment.
PATH=$("$python" -c 'import os, sys; print(os.path.dirname(sys.executable))'):$PATH

# A launcher of the other family would start N separate jobs of one rank each.
fits() {
    case $("$1" --version 2>&1 </dev/null) in
    *"Open MPI"* | *OpenRTE*) [[ $vendor == "Open MPI" ]] ;;
    *) [[ $vendor != "Open MPI" ]] ;;
    esac
}
launcher=${MPIEXEC-}
if [[ -z $launcher ]]; then
    while read -r candidate; do
        if fits "$candidate"; then launcher=$candidate && break; fi
    done < <(type -aP mpiexec mpirun mpiexec.openmpi mpiexec.mpich)
    [[ $launcher ]] || die "mpi4py loads $vendor, but its mpiexec is not on PATH; load its module, or set MPIEXEC"
fi

if [[ $vendor == "Open MPI" ]]; then
    # Each of these is only a default: your environment and mpiexec's options come first.
    if ((EUID == 0)); then
        export OMPI_ALLOW_RUN_AS_ROOT=${OMPI_ALLOW_RUN_AS_ROOT-1}
        export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=${OMPI_ALLOW_RUN_AS_ROOT_CONFIRM-1}
    fi
    # Bound to one core, a rank would share it with its own helper threads.
    export OMPI_MCA_hwloc_base_binding_policy=${OMPI_MCA_hwloc_base_binding_policy-none}
    export PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy-none}
    # Allow more ranks than cores, and then do not spin while waiting.
    export OMPI_MCA_rmaps_base_oversubscribe=${OMPI_MCA_rmaps_base_oversubscribe-1}
    export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy-:oversubscribe}
    if [[ " $* " =~ \ -np?\ ([1-9][0-9]*)\  ]] && ((BASH_REMATCH[1] > $(env -u OMP_NUM_THREADS nproc))); then
        export OMPI_MCA_mpi_yield_when_idle=${OMPI_MCA_mpi_yield_when_idle-1}
    fi
fi
# Called by its full path, Open MPI would put its own folder, and any python there, first on the ranks' PATH.
exec -a "${launcher##*/}" "$launcher" "$@"
