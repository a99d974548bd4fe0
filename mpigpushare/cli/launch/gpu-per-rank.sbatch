#!/usr/bin/env bash
# One rank per GPU. Runs `python ARGS` on every task:
#
#   sbatch [--nodes=2] gpu-per-rank.sbatch script.py ARGUMENT...
#
# Site: add your partition and account, and keep the tasks equal to the GPUs. Ask for GPUs per node:
# where Slurm confines devices, --gpus-per-task and --gpu-bind stop ranks from mapping each other's memory.
#SBATCH --job-name=gpu-per-rank
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:10:00
set -euo pipefail

# Site: load modules and activate the environment here.
python=${PYTHON:-python}

(($#)) || { echo "usage: sbatch [OPTION...] gpu-per-rank.sbatch PYTHON-ARGUMENT..." >&2; exit 2; }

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

exec srun ${plugin:+"--mpi=$plugin"} --kill-on-bad-exit=1 "$python" "$@"
