"""Carrying out a call that the ranks have agreed on: on the GPUs, on the CPUs, or between nodes."""
