"""Times calls and steps, in milliseconds, on the active backend and its default device.

Every section of the benchmarks takes its times through this module.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
from backend import Array, wait_for

MS_PER_SECOND = 1000

# The system adds up other threads' CPU time only at its ticks, so a pause must outlast one tick.
PAUSE_SECONDS = 0.012
# A process that uses less CPU time than this during a pause is idle.
IDLE_CPU_SECONDS = 0.001
MAX_PAUSES = 40

# Repeats steady the time of a quick call. A turn that has lasted this long needs no more of them.
LONG_TURN_MS = 100


def time_call(function: Callable[..., object], *args: Array) -> float:
    """Return the milliseconds that one call takes, until its result is ready."""
    start = time.perf_counter()
    wait_for(function(*args))
    return MS_PER_SECOND * (time.perf_counter() - start)


class _StepClock(keras.callbacks.Callback):
    """Notes when the first step of `fit` or `evaluate` begins, and when each step ends."""

    def __init__(self) -> None:
        super().__init__()
        self.start: float | None = None
        self.ends: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.start is None:
            self.start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # The step may still be running on the device. Reading its loss waits for it.
        float(logs["loss"])
        self.ends.append(time.perf_counter())

    on_test_batch_begin = on_train_batch_begin
    on_test_batch_end = on_train_batch_end


def time_per_step(method: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """Call a model's `fit` or `evaluate`, and return the mean milliseconds of a step.

    TensorFlow may idle for seconds as it closes its data set, so only the steps are timed, and
    not the call around them.
    """
    clock = _StepClock()
    method(*args, **kwargs, verbose=0, callbacks=[clock])
    seconds = clock.ends[-1] - clock.start
    return MS_PER_SECOND * seconds / len(clock.ends)


def wait_until_idle() -> None:
    """Wait until this process is idle, for at most half a second.

    JAX frees a call's temporaries after its result is ready, and torch's threads keep spinning.
    Either would be charged to the next contestant.
    """
    for _ in range(MAX_PAUSES):
        cpu_seconds_before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - cpu_seconds_before < IDLE_CPU_SECONDS:
            return


def race(
    functions: Mapping[str, Callable[..., object]],
    *,
    make_arguments: Callable[[], tuple[Array, ...]] = tuple,
    rounds: int = 5,
    repeats: int = 1,
    timer: Callable[..., float] = time_call,
) -> dict[str, float]:
    """Return the median milliseconds of each function.

    The machine's speed drifts, so the functions take turns, and noise hits them all alike.

    Args:
        functions: The contestants, by name.
        make_arguments: Makes the arguments of each call, off the clock. By default there are none.
        rounds: The number of turns that count. One round of warm-up comes before them.
        repeats: The most calls in one turn.
        timer: Takes a function and its arguments, and returns the milliseconds of one call.
    """

    def take_turn(function: Callable[..., object]) -> list[float]:
        wait_until_idle()
        turn_times: list[float] = []
        while len(turn_times) < repeats and sum(turn_times) < LONG_TURN_MS:
            arguments = wait_for(make_arguments())
            turn_times.append(timer(function, *arguments))
            del arguments  # Free them before the next call's arguments are made.
        return turn_times

    # The warm-up round pays for compilation, so its times are dropped.
    for function in functions.values():
        take_turn(function)

    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            times[name].extend(take_turn(function))
    return {name: statistics.median(values) for name, values in times.items()}
