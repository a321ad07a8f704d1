"""Runs the Triton backend on CUDA, or in Triton's interpreter on a machine without it."""

import os
import zlib
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

import assignkit as ak

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter takes seconds for each call, so by default it runs one in this many cases of the shared suites.
INTERPRETER_STRIDE = (
    1 if torch.cuda.is_available() else int(os.environ.get("ASSIGNKIT_INTERPRETER_STRIDE", "150"))
)


@cache
def configure_interpreter():
    """Remove two costs of Triton's interpreter that do not affect results, and are most of its time."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, function_type = interpreter.interpreter_builder, interpreter.InterpretedFunction
    builder.options = replace(
        builder.options, sanitize_overflow=False
    )  # Compiled kernels do not check either.
    launch, call, patched_modules = function_type.run, function_type.__call__, set()

    def launch_kernel(self, *arguments, **options):
        patched_modules.clear()
        return launch(self, *arguments, **options)

    def call_function(self, *arguments, **options):
        """Patch Triton's language once for each module and launch, and not on every call."""
        function = self.rewrite() if self.fn.__module__ in patched_modules else partial(call, self)
        patched_modules.add(self.fn.__module__)
        return function(*arguments, **options)

    function_type.run, function_type.__call__ = launch_kernel, call_function


def use_kernels():
    configure_interpreter()
    return ak.ops.use_backend("triton")


def is_case_sampled(node_id, weight=1):
    """Return whether the shared test case `node_id` runs on Triton, with a probability proportional to `weight`."""
    return zlib.crc32(node_id.encode()) % INTERPRETER_STRIDE < weight


def pad_scene(scene, capacity=None):
    return replace(scene, objects=scene.objects.pad(capacity or scene.objects.get_capacity(scene.grid)))
