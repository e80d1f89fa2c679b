"""Spreads the parts of a kernel's work over the CPU's cores."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import numpy as np

from keras_perplexity._backends import backend

_MAX_THREADS = 16  # Waking more would cost what they save.


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """Kept between calls, as a new thread shares its parent's core for some milliseconds."""
    return ThreadPoolExecutor(_MAX_THREADS, "keras_perplexity", lambda: np.seterr(all="ignore"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def share(
    work: Callable[[Iterator[Any]], None], tasks: list[Any], most: int = _MAX_THREADS
) -> None:
    """Call `work` on up to `most` threads. Each takes the next of `tasks` when it is free."""
    count = len(tasks) // 2 and min(most, _MAX_THREADS, len(tasks) // 2, backend.threads())
    if count <= 1 or not threading.main_thread().is_alive():  # Pools close when that ends.
        work(iter(tasks))
        return
    queue: SimpleQueue[Any] = SimpleQueue()
    for task in [*tasks, *[None] * count]:
        queue.put(task)
    helpers = [_pool().submit(work, iter(queue.get, None)) for _ in range(count - 1)]
    work(iter(queue.get, None))
    for helper in helpers:
        helper.result()
