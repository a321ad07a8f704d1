"""Processes that start quickly, because they are forked from one that has imported the library."""

import multiprocessing
import os
import sys
from datetime import timedelta

import torch

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    [
        "assignkit.training.train",
        "assignkit.models.detr.transformer",
        "pytest",
        "torch._dynamo",
    ]
)


def run_processes(target, *arguments, timeout=200):
    """Run `target` once for each tuple of arguments, concurrently, and return the exit codes."""
    processes = [
        FORK_CONTEXT.Process(target=target, args=process_arguments) for process_arguments in arguments
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def join_process_group(rank, directory):
    """Make this process one of two that communicate over gloo on the loopback interface."""
    torch.set_num_threads(1)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = (directory / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=100), world_size=2, rank=rank)
