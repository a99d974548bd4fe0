"""Putting host memory on the NUMA node that a GPU is attached to."""

import ctypes
import mmap
import platform
from collections.abc import Sequence
from pathlib import Path

from ..cuda.device import Device

PCI_DEVICES = Path("/sys/bus/pci/devices")
_MBIND = {"x86_64": 237, "aarch64": 235}.get(platform.machine(), -1)  # the C library has no wrapper
_PREFERRED = 1
_WORD_BITS = 64


def node_of(device: Device | None) -> int | None:
    """Return a GPU's NUMA node, if Linux knows it. The GPU may be hidden from this process."""
    try:
        node = int((PCI_DEVICES / device.pci_bus_id.lower() / "numa_node").read_text()) if device else -1
    except OSError:
        return None
    return node if node >= 0 else None


def spread(address: int, nbytes: int, nodes: Sequence[int | None]) -> None:
    """Ask for equal parts of shared pages that are yet to be allocated to lie on these nodes.

    It is only a preference, and a container or a cpuset may refuse it.
    """
    for part, node in enumerate(nodes):
        start, end = (-(-nbytes * edge // (len(nodes) * mmap.PAGESIZE)) * mmap.PAGESIZE for edge in (part, part + 1))
        if node is not None:
            mask = (ctypes.c_uint64 * (node // _WORD_BITS + 1))()
            mask[-1] = 1 << node % _WORD_BITS
            arguments = _MBIND, address + start, end - start, _PREFERRED, ctypes.addressof(mask), node + 2, 0
            ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))
