"""Time and peak memory, on the active backend and its default device."""

import contextlib
import ctypes
import importlib
import pathlib
import re
import statistics
import sys
import time

import keras

BACKEND = keras.backend.backend()
framework = importlib.import_module(BACKEND)

if BACKEND == "torch":
    ON_GPU = framework.cuda.is_available()
elif BACKEND == "jax":
    ON_GPU = framework.default_backend() == "gpu"
else:
    ON_GPU = bool(framework.config.list_logical_devices("GPU"))


def wait(result):
    """Block until the device has computed `result`."""
    if BACKEND == "jax":
        framework.block_until_ready(result)
    elif ON_GPU and BACKEND == "torch":
        framework.cuda.synchronize()
    elif ON_GPU:
        framework.test.experimental.sync_devices()
    return result


def once(function, *args):
    """Milliseconds for one call."""
    start = time.perf_counter()
    wait(function(*args))
    return 1e3 * (time.perf_counter() - start)


class _Clock(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.start, self.ends = None, []

    def on_train_batch_begin(self, batch, logs=None):
        self.start = self.start or time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        float(logs["loss"])  # Waits for the step.
        self.ends.append(time.perf_counter())

    on_test_batch_begin, on_test_batch_end = on_train_batch_begin, on_train_batch_end


def per_step(method, *args, **kwargs):
    """Milliseconds for each step of `fit` or `evaluate`.

    The call around them is left out: TensorFlow may idle for seconds as it closes its data set.
    """
    method(*args, **kwargs, verbose=0, callbacks=[clock := _Clock()])
    return 1e3 * (clock.ends[-1] - clock.start) / len(clock.ends)


def settle():
    """Wait until this process is idle, for at most half a second.

    JAX frees a call's temporaries after its result is ready, and torch's threads spin on.
    Either would be charged to the next contestant.
    """
    for _ in range(40):
        before = time.process_time()
        time.sleep(0.012)  # Other threads' time is counted only at the system's ticks.
        if time.process_time() - before < 0.001:
            return


def race(functions, arguments=tuple, rounds=5, repeats=1, timer=once):
    """Median milliseconds of each function. They take turns, so noise hits all alike."""
    times = {name: [] for name in functions}
    for turn in range(rounds + 1):
        for name, function in functions.items():
            calls = []
            settle()
            while len(calls) < repeats and sum(calls) < 100:
                calls.append(timer(function, *wait(arguments())))
            times[name] += calls if turn else []
    return {name: statistics.median(values) for name, values in times.items()}


def extra_memory(function, *args):
    """Peak MiB that one call adds, or None where that cannot be read."""
    if ON_GPU and BACKEND == "torch":
        framework.cuda.reset_peak_memory_stats()
        before = framework.cuda.memory_allocated()
        wait(function(*args))
        return (framework.cuda.max_memory_allocated() - before) / 2**20
    if ON_GPU and BACKEND == "jax":  # Its peak cannot be reset, so ask the compiler.
        program = getattr(function, "program", None)
        return program and program(*args).compile().memory_analysis().temp_size_in_bytes / 2**20
    if BACKEND == "tensorflow":  # Its allocator reuses memory that the system sees as held.
        config, device = framework.config.experimental, "GPU:0" if ON_GPU else "CPU:0"
        try:
            config.reset_memory_stats(device)
        except ValueError:  # On some CPUs it has no allocator of its own.
            return _extra_resident(function, *args)
        before = config.get_memory_info(device)["current"]
        host = _extra_resident(function, *args) or 0
        return max(host, (config.get_memory_info(device)["peak"] - before) / 2**20)
    return _extra_resident(function, *args)


def _extra_resident(function, *args):
    if sys.platform != "linux":
        return None
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    wait(function(*args))
    return max(0.0, resident("VmHWM") - before)


def resident(field="VmRSS"):
    """MiB of this process that are in memory (Linux)."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024
