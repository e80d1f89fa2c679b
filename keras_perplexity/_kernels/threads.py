"""Spreads the parts of a kernel's work over the CPU's cores."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import numpy as np

from keras_perplexity._backends import backend

_MAX_THREADS = 16  # Starting more would cost what they save.


def share(
    work: Callable[[Iterator[Any]], None], tasks: list[Any], most: int = _MAX_THREADS
) -> None:
    """Call `work` on up to `most` threads. Each takes the next of `tasks` when it is free."""
    count = min(most, _MAX_THREADS, len(tasks) // 2, backend.threads())
    if count <= 1:
        work(iter(tasks))
        return
    queue: SimpleQueue[Any] = SimpleQueue()
    for task in [*tasks, *[None] * count]:
        queue.put(task)
    with ThreadPoolExecutor(count - 1, initializer=lambda: np.seterr(all="ignore")) as pool:
        helpers = [pool.submit(work, iter(queue.get, None)) for _ in range(count - 1)]
        work(iter(queue.get, None))
        for helper in helpers:
            helper.result()
