"""Compiles the kernels that the losses launch, for two GPU architectures, and prints their resources.

It must run in a process without TRITON_INTERPRET: python -m tests.kernels.compile_kernels [--all]
Without --all, each kernel is compiled only with the first score function that launches it, forward and backward.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import assignkit as ak
from assignkit.ops.backends.triton import evaluation, launch, reductions, solvers
from tests.kernels.backend import pad_scene
from tests.methods.comparison import ORIENTED, differentiate_loss
from tests.scenes import make_scene, move_scene, orient_scene, with_ignore_regions, with_outputs


def compile_launch(name, arguments, options, capability):
    """Specialize the kernel on `arguments` as a launch does, and compile it."""
    kernel, arguments = launch.load_kernel(name, arguments)
    target = GPUTarget("cuda", capability, 32)
    backend, options = make_backend(target), options | {"enable_fp_fusion": False}
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed_options, *source_arguments = kernel._pack_args(backend, options, *binder(*arguments, **options))
    return triton.compile(ASTSource(kernel, *source_arguments), target, vars(parsed_options))


def get_resource_usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        text = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return {key: int(value) for key, value in re.findall(r"(REG|STACK):(\d+)", text)}


def compile_methods(*, with_every_function):
    usages, compiled_variants = {}, set()

    def compile_kernel(name, device, grid, *arguments, **options):
        variant = name, name == "evaluate_kernel" and arguments[1] is None
        if variant in compiled_variants and not with_every_function:
            return
        compiled_variants.add(variant)
        for capability in (75, 90):
            compiled = compile_launch(name, arguments, options, capability)
            if compiled.hash not in usages:
                usages[compiled.hash] = {"kernel": name, "sm": capability, **get_resource_usage(compiled)}

    scene = pad_scene(with_ignore_regions(make_scene(mask="random")))
    oriented_scene = move_scene(pad_scene(orient_scene(make_scene())), "meta")
    scene = move_scene(with_outputs(scene, logits=scene.predictions.logits.to(torch.float16)), "meta")
    with (
        patch.object(evaluation, "launch_kernel", compile_kernel),
        patch.object(reductions, "launch_kernel", compile_kernel),
        patch.object(solvers, "launch_kernel", compile_kernel),
    ):
        for name in ak.list_methods():
            differentiate_loss(ak.create_loss(name, 3, min_positives=1).to("meta"), scene)
        compiled_variants.discard(("evaluate_kernel", False))  # Also the exact IoU's backward kernel.
        for name in ORIENTED if with_every_function else ["fcos"]:
            differentiate_loss(ak.create_loss(name, 3, min_positives=1).to("meta"), oriented_scene)
    return list(usages.values())


if __name__ == "__main__":
    print(json.dumps(compile_methods(with_every_function="--all" in sys.argv)))
