"""CUDA graph capture of a function that may call `torch.distributed.all_reduce`."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import distributed
from torch.overrides import TorchFunctionMode


class _AllReduceInterceptor(TorchFunctionMode):
    def __init__(self, callback: Callable[[Callable[[], object]], object]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is distributed.all_reduce:
            self._callback(partial(function, *args, **(kwargs or {})))
            return None
        return function(*args, **(kwargs or {}))


@contextmanager
def intercept_all_reduce(callback: Callable[[Callable[[], object]], object]) -> Iterator[None]:
    """Pass each `all_reduce` call of this thread to `callback`, as a function, instead of running it."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    with _AllReduceInterceptor(callback) if is_distributed else nullcontext():
        yield


@contextmanager
def _protect_capture() -> Iterator[None]:
    """Prevent what would invalidate a capture, from which PyTorch's allocator and generator do not recover.

    A synchronization raises before it reaches CUDA, and the garbage collector destroys no other graph.
    """
    is_gc_enabled, sync_mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # The mode warns that it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    gc.disable()
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(sync_mode)
        if is_gc_enabled:
            gc.enable()


class GraphPool:
    """The stream and the memory pool that a set of graphs share.

    A replay may overwrite the outputs of any other graph of the pool, so read outputs before the next replay.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._handle = torch.cuda.graph_pool_handle()
        # All graphs live as long as the pool: destroying one frees the cuBLAS workspace that the others use.
        self._graphs: list[SegmentedGraph] = []

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run on the capture stream, ordered with the current one. Warm-up and capture both need it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture[T](self, function: Callable[[], T]) -> tuple["SegmentedGraph", T]:
        """Record `function` without running it. Return the graph, and the outputs that each replay fills."""
        graph = SegmentedGraph()
        self._graphs.append(graph)

        def begin_segment() -> None:
            graph.segments.append(torch.cuda.CUDAGraph())
            # In the global mode, an event query of NCCL's watchdog thread would invalidate the capture.
            graph.segments[-1].capture_begin(self._handle, capture_error_mode="thread_local")

        def split_segment(collective: Callable[[], object]) -> None:
            graph.segments[-1].capture_end()
            graph.collectives.append(collective)
            begin_segment()

        torch.cuda.empty_cache()  # The pool cannot reuse the blocks that eager calls left in the cache.
        with self.use_stream(), _protect_capture(), intercept_all_reduce(split_segment):
            begin_segment()
            try:
                return graph, function()
            finally:
                graph.segments[-1].capture_end()


class SegmentedGraph:
    """One CUDA graph, or with several processes one graph between each two `all_reduce` calls.

    The collectives run eagerly. So any distributed backend works, and each process captures independently.
    """

    def __init__(self) -> None:
        self.segments: list[torch.cuda.CUDAGraph] = []
        self.collectives: list[Callable[[], object]] = []

    def replay(self, *, communicate: bool = True) -> None:
        """Enqueue the recorded work on the current stream. `communicate=False` omits the collectives."""
        self.segments[0].replay()
        for collective, segment in zip(self.collectives, self.segments[1:], strict=True):
            if communicate:
                collective()
            segment.replay()
