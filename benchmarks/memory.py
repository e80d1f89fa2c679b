"""Measures memory, in MiB, for the sections of the benchmarks.

No one gauge works everywhere, so `extra_memory` picks the one that suits the backend and device.
"""

import contextlib
import ctypes
import pathlib
import re
import sys
from collections.abc import Callable
from typing import Any

from backend import BACKEND, ON_GPU, Array, framework, wait_for

KIB_PER_MIB = 1024
BYTES_PER_MIB = 2**20
# Linux resets a process's peak resident memory when this is written to its `clear_refs` file.
RESET_PEAK_COMMAND = "5"


def extra_memory(
    function: Callable[..., object], *args: Array, lower: Callable[..., Any] | None = None
) -> float | None:
    """Return the peak MiB that one call adds, or None where that cannot be read.

    JAX's peak on a GPU cannot be reset, so there the compiler is asked for the size of the
    program's temporaries. That needs `lower`, which takes `args` and returns the lowered program.
    """
    if ON_GPU and BACKEND == "torch":
        return _extra_on_torch_gpu(function, *args)
    if ON_GPU and BACKEND == "jax":
        if lower is None:
            return None
        program = lower(*args).compile()
        return program.memory_analysis().temp_size_in_bytes / BYTES_PER_MIB
    if BACKEND == "tensorflow":
        return _extra_on_tensorflow(function, *args)
    return _extra_resident(function, *args)


def resident_memory() -> float:
    """Return the MiB of this process that are in memory now. This works only on Linux."""
    return _read_process_status("VmRSS")


def peak_resident_memory() -> float:
    """Return the most MiB that this process has had in memory. This works only on Linux."""
    return _read_process_status("VmHWM")


def _extra_on_torch_gpu(function: Callable[..., object], *args: Array) -> float:
    framework.cuda.reset_peak_memory_stats()
    bytes_before = framework.cuda.memory_allocated()
    wait_for(function(*args))
    peak_bytes = framework.cuda.max_memory_allocated()
    return (peak_bytes - bytes_before) / BYTES_PER_MIB


def _extra_on_tensorflow(function: Callable[..., object], *args: Array) -> float | None:
    """Return the larger of the system's figure and that of TensorFlow's allocator.

    The allocator reuses memory that the system sees as held, so the system alone may miss a peak.
    """
    config = framework.config.experimental
    device = "GPU:0" if ON_GPU else "CPU:0"
    try:
        config.reset_memory_stats(device)
    except ValueError:
        # On some CPUs, TensorFlow has no allocator of its own.
        return _extra_resident(function, *args)
    bytes_before = config.get_memory_info(device)["current"]
    system_mib = _extra_resident(function, *args) or 0
    peak_bytes = config.get_memory_info(device)["peak"]
    allocator_mib = (peak_bytes - bytes_before) / BYTES_PER_MIB
    return max(system_mib, allocator_mib)


def _extra_resident(function: Callable[..., object], *args: Array) -> float | None:
    if sys.platform != "linux":
        return None
    # The call could reuse, unseen, freed memory that glibc still holds. Hand that back first.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text(RESET_PEAK_COMMAND)
    mib_before = resident_memory()
    wait_for(function(*args))
    return max(0.0, peak_resident_memory() - mib_before)


def _read_process_status(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    kib = int(re.search(rf"{field}:\s*(\d+)", status).group(1))
    return kib / KIB_PER_MIB
