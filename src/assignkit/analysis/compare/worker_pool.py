"""Running jobs in this process, or in parallel worker processes. A failed job does not stop the others."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from multiprocessing import get_context, parent_process
from threading import Thread
from typing import Literal, Self

import torch

from assignkit.errors import InputError, OutOfMemoryInputError

_MAX_JOBS_PER_GPU = 4
_GPU_BYTES_PER_JOB = 6 << 30
_CORES_PER_JOB = 3  # the training process and its loader workers


@dataclass(frozen=True)
class Failure:
    """The `reason` why a job gave no result."""

    reason: str
    is_out_of_memory: bool = False

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        is_out_of_memory = isinstance(error, OutOfMemoryInputError | torch.OutOfMemoryError)
        return cls(prefix + " ".join(str(error).split())[:500], is_out_of_memory)


def count_workers(device: torch.device, jobs: int | Literal["auto"] | None) -> int:
    """Return the number of workers: `jobs` if it is an int, and otherwise at least 1.

    None gives one worker per GPU. "auto" gives up to `_MAX_JOBS_PER_GPU`, as the GPU memory and the CPU cores allow.
    """
    gpu_count = torch.cuda.device_count() if device.type == "cuda" else 0
    if isinstance(jobs, int) or jobs is None or not gpu_count:
        return jobs if isinstance(jobs, int) else max(1, gpu_count)
    memory = min(torch.cuda.get_device_properties(index).total_memory for index in range(gpu_count))
    limits = memory // _GPU_BYTES_PER_JOB, (os.cpu_count() or 1) // (_CORES_PER_JOB * gpu_count)
    return gpu_count * max(1, min(_MAX_JOBS_PER_GPU, *limits))


class WorkerPool:
    """Workers that each run one job at a time. With a `size` of 1, the worker is this process.

    Args:
        device: If it is CUDA, the workers are spread evenly over the GPUs.
        size: The number of workers.
        prepare: Called first in each new process, to register the user's methods.
    """

    def __init__(self, device: torch.device, size: int, prepare: Callable[[], None] | None) -> None:
        gpu_count = torch.cuda.device_count() if device.type == "cuda" else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = (visible.split(",") if visible else list(map(str, range(gpu_count))))[:gpu_count]
        self.size, self._prepare = size, prepare
        self._executors: dict[int, ProcessPoolExecutor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._shut_down()

    def run_jobs[K, T](self, jobs: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, T | Failure]]:
        """Start `jobs` in order, and yield each one's key and result when it ends.

        A job that runs out of memory on a shared device is retried afterwards, with the device to itself.
        """
        if self.size == 1:
            for key, job in jobs.items():
                try:
                    result: T | Failure = job()
                except Exception as error:
                    result = Failure.from_exception(error)
                yield key, result
            return
        retried, device_count = {}, max(1, len(self._gpus))
        for key, result in self._run_in_processes(jobs, self.size):
            if isinstance(result, Failure) and result.is_out_of_memory and self.size > device_count:
                retried[key] = jobs[key]
            else:
                yield key, result
        if retried:
            self._shut_down()  # Idle workers keep their cached memory.
            yield from self._run_in_processes(retried, device_count)

    def _run_in_processes[K, T](
        self, jobs: Mapping[K, Callable[[], T]], worker_count: int
    ) -> Iterator[tuple[K, T | Failure]]:
        pending, idle_workers = list(jobs)[::-1], list(range(worker_count))[::-1]
        running: dict[Future[T], tuple[K, int]] = {}
        while pending or running:
            while pending and idle_workers:
                key, worker = pending.pop(), idle_workers.pop()
                running[self._get_executor(worker).submit(jobs[key])] = key, worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                key, worker = running.pop(future)
                idle_workers.append(worker)
                try:
                    result: T | Failure = future.result()
                except Exception as error:  # The process may be dead, or its CUDA context unusable.
                    self._executors.pop(worker).shutdown()
                    result = Failure.from_exception(error)
                yield key, result

    def _get_executor(self, worker: int) -> ProcessPoolExecutor:
        if worker not in self._executors:
            gpu = self._gpus[worker % len(self._gpus)] if self._gpus else None
            arguments = gpu, self.size, torch.get_num_threads(), self._prepare
            self._executors[worker] = ProcessPoolExecutor(
                1, get_context("spawn"), _initialize_worker, arguments
            )
        return self._executors[worker]

    def _shut_down(self) -> None:
        while self._executors:
            self._executors.popitem()[1].shutdown(cancel_futures=True)


def _initialize_worker(
    gpu: str | None, worker_count: int, thread_count: int, prepare: Callable[[], None] | None
) -> None:
    """Select one GPU and an equal part of the cores, and terminate this process when its parent exits."""
    Thread(target=_terminate_with_parent, daemon=True).start()
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    os.environ["LOCAL_WORLD_SIZE"] = str(worker_count)
    torch.set_num_threads(max(1, thread_count // worker_count))
    if prepare is not None:
        prepare()


def _terminate_with_parent() -> None:
    """Wait until the parent process exits, and then send SIGTERM to this process until it terminates."""
    if (parent := parent_process()) is None:
        return
    parent.join()
    while True:  # Training defers the signal to save a checkpoint, and the executor catches its SystemExit.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)
