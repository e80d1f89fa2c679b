"""Spreads the blocks of a NumPy or Numba kernel over the CPU's cores."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from keras_perplexity._backends import backend

# Waking a thread costs time. That is repaid only if it gets several tasks, and only up to some
# number of threads.
_MIN_TASKS_PER_THREAD = 2
_MAX_THREADS = 16


def run_on_threads[Task](
    work: Callable[[Iterator[Task]], None], tasks: list[Task], max_threads: int = _MAX_THREADS
) -> None:
    """Call `work` once on each of several threads, the caller's among them.

    Each call iterates over the tasks that no other thread has taken yet.
    """
    num_threads = min(len(tasks) // _MIN_TASKS_PER_THREAD, max_threads, _MAX_THREADS)
    if num_threads > 1:
        num_threads = min(num_threads, backend.num_threads())
    # Python closes every pool when the main thread ends, though other threads may go on.
    if num_threads <= 1 or not threading.main_thread().is_alive():
        work(iter(tasks))
        return

    queue: SimpleQueue[Task | None] = SimpleQueue()
    for task in tasks:
        queue.put(task)
    for _ in range(num_threads):
        queue.put(None)  # This tells one thread to stop.

    def work_until_done() -> None:
        work(iter(queue.get, None))

    helpers = [_pool().submit(work_until_done) for _ in range(num_threads - 1)]
    work_until_done()
    for helper in helpers:
        helper.result()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """The pool is kept, as a new thread shares its parent's core for some milliseconds."""
    return ThreadPoolExecutor(
        max_workers=_MAX_THREADS,
        thread_name_prefix="keras_perplexity",
        initializer=lambda: np.seterr(all="ignore"),
    )


# A forked process has none of its parent's threads, so it needs a pool of its own.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
