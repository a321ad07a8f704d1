"""CPU time of one optimizer step and one EMA update on the default model: ours against timm's and PyTorch's.

python benchmarks/optimizers.py
"""

from statistics import median
from time import process_time

import timm.optim
import torch
from timm.utils import ModelEmaV3

from assignkit.runs.device import keep_freed_memory
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunMetadata
from assignkit.training.defaults import resolve_config
from assignkit.training.optimizer import WeightEma, create_optimizers

REPEAT_COUNT = 9


def print_time(name, function):
    durations = []
    for _ in range(REPEAT_COUNT):
        start = process_time()
        function()
        durations.append(process_time() - start)
    print(f"| {name} | {1000 * median(durations):.1f} |", flush=True)


def main():
    keep_freed_memory()
    metadata = RunMetadata(classes=("a",), category_ids=(1,), max_detections=100, counts={}, split_seed=None)
    run = Run.create(resolve_config({"size": 320}), metadata, download=False)
    parameters = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    # PyTorch's Muon accepts only matrices, so it gets flattened copies and no other parameters.
    matrices = [torch.nn.Parameter(p.detach().flatten(1).clone()) for p in parameters if p.ndim > 1]
    for parameter in parameters + matrices:
        parameter.grad = torch.randn_like(parameter)
    ema, timm_ema = WeightEma(run.model), ModelEmaV3(run.model)

    print("| Implementation | ms |\n|---|--:|")
    print_time("Muon, assignkit", create_optimizers(run.config, run.model, run.loss)["optimizer"].step)
    print_time("Muon, timm", timm.optim.Muon(parameters, 0.0).step)
    print_time("Muon, PyTorch", torch.optim.Muon(matrices, 0.0).step)
    print_time("EMA, assignkit", lambda: ema.update(0.001))
    print_time("EMA, timm", lambda: timm_ema.update(run.model))


if __name__ == "__main__":
    main()
