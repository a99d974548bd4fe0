#!/usr/bin/env bash
# Several ranks per GPU. Runs `python ARGS` on every task; MPS=1 adds a private MPS daemon on each node:
#
#   [MPS=1] sbatch [--nodes=2] shared-gpu.sbatch script.py ARGUMENT...
#
# Site: add your partition and account. Ask for GPUs per node: where Slurm confines devices,
# --gpus-per-task and --gpu-bind stop ranks from mapping each other's memory.
#SBATCH --job-name=shared-gpu
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=1
#SBATCH --time=00:10:00
set -euo pipefail

# Site: load modules and activate the environment here.
python=${PYTHON:-python}

(($#)) || { echo "usage: sbatch [OPTION...] shared-gpu.sbatch PYTHON-ARGUMENT..." >&2; exit 2; }

# The wrong plugin starts N separate jobs of one rank each. Site: SLURM_MPI_TYPE overrides this choice.
library=$(MPI4PY_RC_INITIALIZE=0 "$python" -c 'from mpi4py import MPI; print(MPI.get_vendor(), [MPI.Get_library_version()])')
case $library in
*"CRAY MPICH"*) plugin= ;; # It comes with its own, which is the site's default.
*"Open MPI"*) plugin=pmix ;;
*) plugin=pmi2 ;;
esac
plugin=${SLURM_MPI_TYPE:-$plugin}

# Under `-m mpi4py` an uncaught exception aborts the job. It cannot precede options such as -u.
case $1 in -m | -c | [!-]*) set -- -m mpi4py "$@" ;; esac
set -- "$python" "$@"

if [[ ${MPS:-0} != 0 ]]; then
    # Slurm runs a copy of this script in its spool directory, so ask it where the original is.
    # Site: an edited with-mps.sh counts if it is beside that, or named in WITH_MPS. Else the package's own does.
    original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
    wrapper=${WITH_MPS:-$(dirname "${original%%.sbatch*}")/with-mps.sh}
    if [[ -x $wrapper ]]; then
        set -- "$wrapper" "$@"
    elif [[ -v WITH_MPS && $WITH_MPS ]]; then
        echo "shared-gpu.sbatch: no $wrapper; set WITH_MPS to its path" >&2
        exit 1
    else
        set -- "$python" -m mpigpushare mps "$@"
    fi
fi

exec srun ${plugin:+"--mpi=$plugin"} --kill-on-bad-exit=1 "$@"
