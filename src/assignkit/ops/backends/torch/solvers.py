"""The solvers in PyTorch and SciPy."""

from collections.abc import Mapping
from itertools import pairwise, product
from typing import Any

import numpy as np
import scipy  # It imports its subpackages on first use.
import torch
from torch import Tensor

from assignkit.ops.backends.torch.compaction import find_indices, get_chunk_rows
from assignkit.ops.backends.torch.evaluation import call_function, create_view
from assignkit.ops.candidates import Candidates
from assignkit.ops.pair_view import PairFunction, PerClass
from assignkit.structures import Pairs, Scene


def evaluate_all_pairs(scene: Scene, function: PairFunction, inputs: Mapping[str, Any]) -> Tensor:
    candidates, prior = Candidates(scene), torch.arange(scene.shape[1], device=scene.device)
    values = scene.objects.boxes.new_empty(len(scene.objects), len(prior))
    index, counts = torch.arange(len(values), device=scene.device), scene.objects.counts
    step = get_chunk_rows(values, len(prior))
    # A chunk of one image broadcasts its predictions, which is faster if the mean image fills 1/8 of a chunk.
    is_split = len(index) == sum(counts) > max(2 * step, len(counts) * step // 8)
    images = index.split(counts) if is_split else [index]
    for owner in (chunk for rows in images for chunk in rows.split(step)):
        # Predictions are gathered by row, and those that all rows of the chunk share are broadcast.
        image, label = (x[owner] for x in (scene.objects.image, scene.objects.labels))
        image, label = (x[:1] if len(set(x.tolist())) == 1 else x for x in (image, label))
        slot = prior.add(image[:, None], alpha=len(prior)).expand(len(owner), -1)
        view = create_view(candidates, pairs := Pairs(owner[:, None], prior, slot))
        if (outputs := scene.predictions) is not None:
            boxes = outputs.boxes.permute(2, 0, 1).index_select(1, image).permute(1, 2, 0)
            view.predicted_box, view.class_logit = boxes.float(), outputs.logits[image, :, label].float()
        rows = {k: x.tensor[image, :, label].float() for k, x in inputs.items() if isinstance(x, PerClass)}
        values.index_copy_(0, owner, call_function(candidates, function, {**inputs, **rows}, pairs, view))
    return values


def solve_linear_assignment(cost: Tensor, offsets: Tensor) -> Tensor:
    costs, matches = cost.cpu().numpy(), np.full(cost.shape[:2], -1)
    for (start, end), problem in product(pairwise(offsets.tolist()), range(cost.shape[1])):
        matrix = costs[start:end, problem]
        try:
            rows, columns = scipy.optimize.linear_sum_assignment(matrix)
        except ValueError:  # There is NaN or -inf, or no complete matching. Use a dominating cost instead.
            is_allowed = np.isfinite(matrix)
            penalty = 2 * len(matrix) * np.float64(np.abs(matrix).max(initial=1, where=is_allowed))
            rows, columns = scipy.optimize.linear_sum_assignment(np.where(is_allowed, matrix, penalty))
            columns[~is_allowed[rows, columns]] = -1
        matches[start + rows, problem] = columns
    return torch.from_numpy(matches).to(cost.device)


def scale_plan(plan: Tensor, indices: Tensor, supply: Tensor, demand: Tensor, count: int) -> list[Tensor]:
    values, coordinates, row_mass, column_mass = (x.cpu().numpy() for x in (plan, indices, supply, demand))
    matrix = scipy.sparse.coo_array((values, coordinates), (len(supply), len(demand))).tocsr()
    transposed, row_factor = matrix.T, np.ones(len(supply))
    for _ in range(count):
        column_factor = column_mass / (transposed @ row_factor + 1e-300)
        row_factor = row_mass / (matrix @ column_factor + 1e-300)
    return [torch.from_numpy(x).log_().to(plan) for x in (row_factor, column_factor)]


def fit_gaussian_mixture(samples: Tensor, mask: Tensor) -> Tensor:
    x, present = samples.where(mask, 0), mask.to(samples.dtype)
    mean = torch.stack([x.where(mask, torch.inf).amin(1), x.where(mask, -torch.inf).amax(1)])[..., None]
    log_density = (x - mean).square_().add_(np.log(8 * np.pi)) / -2  # weights of 0.5 and variances of 1
    result, rows = torch.empty_like(log_density), torch.arange(len(x), device=x.device)
    bound = x.new_full((len(x),), -torch.inf)
    for _ in range(100):
        peak = torch.maximum(*log_density)
        responsibility = log_density.sub_(peak).exp_()
        total = responsibility.sum(0)
        responsibility.mul_(present / total)
        new_bound = total.log_().add_(peak).mul_(present).sum(1) / present.sum(1)
        mass = responsibility.sum(2, keepdim=True) + 10 * torch.finfo(x.dtype).eps
        square = (x - (responsibility * x).sum(2, keepdim=True) / mass).square_()
        variance = responsibility.mul_(square).sum(2, keepdim=True) / mass + 1e-6
        log_peak = (mass / mass.sum(0)).log_().sub_((2 * np.pi * variance).log_(), alpha=0.5)
        result.index_copy_(1, rows, log_density := torch.addcmul(log_peak, square, -0.5 / variance))
        if not len(active := find_indices((new_bound - bound).abs_() >= 1e-3)):
            break
        rows, x, present, bound = (values.index_select(0, active) for values in (rows, x, present, new_bound))
        log_density = log_density.index_select(1, active)
    return result
