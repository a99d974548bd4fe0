"""Comm: mpi4py's calls on GPU arrays, translated to a Group's, staged through the host, or direct."""

# First, because under `mpigpushare run` importing MPI imports the modules below.
from mpi4py import MPI  # noqa: F401

from .comm import Comm

__all__ = ["Comm"]
