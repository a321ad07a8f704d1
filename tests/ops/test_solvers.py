"""The solvers on both backends, against exhaustive search, SciPy, a dense Sinkhorn loop and scikit-learn."""

from itertools import accumulate, product

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

import assignkit as ak
from tests.kernels.backend import KERNEL_DEVICE, use_kernels
from tests.oracles.formulas import giou
from tests.oracles.paa import fit_mixture
from tests.scenes import make_scene, move_scene


@pytest.fixture(params=["torch", "triton"])
def device(request):
    """Select a backend, and return the device on which it runs."""
    with use_kernels() if request.param == "triton" else ak.ops.use_backend("torch"):
        yield KERNEL_DEVICE


def solve_matrix(cost, device):
    return ak.ops.solve_linear_assignment(cost.to(device), torch.tensor([0, len(cost)])).cpu()


def evaluate_matching(cost, columns):
    """Return minus the number of matches and their total cost, which are lowest for the best matching."""
    matched = [(row, column) for row, column in enumerate(columns) if column >= 0]
    total = sum(cost[row][column] for row, column in matched)
    is_feasible = len({column for _, column in matched}) == len(matched) and np.isfinite(total)
    return (-len(matched), total) if is_feasible else (1, 0)


def test_assignment_of_ragged_layers_equals_scipy(device):
    counts, generator = [4, 0, 7], torch.Generator().manual_seed(0)
    offsets = [0, *accumulate(counts)]
    # Rows agree on which columns are cheap, which makes augmenting paths long. The last 3 rows are padding.
    cost = torch.rand(offsets[-1] + 3, 2, 6, generator=generator) + 2 * torch.rand(2, 6, generator=generator)
    expected = torch.full(cost.shape[:2], -1)
    for (start, count), layer in product(zip(offsets, counts, strict=False), range(2)):
        rows, columns = linear_sum_assignment(cost[start : start + count, layer])
        expected[start + rows, layer] = torch.from_numpy(columns)
    assert ak.ops.solve_linear_assignment(cost.to(device), torch.tensor(offsets)).cpu().equal(expected)


def test_assignment_with_more_columns_than_lanes_equals_scipy(device):
    cost = torch.rand(6, 2500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    cost[:, [5, 1029, 2053, 2499]] -= 2  # The first three share a lane.
    assert solve_matrix(cost, device).tolist() == linear_sum_assignment(cost)[1].tolist()


def test_assignment_with_ties_and_forbidden_entries_equals_exhaustive_search(device):
    generator = np.random.default_rng(0)
    for _ in range(12):
        cost = generator.integers(-5, 6, generator.integers(1, 6, 2)).astype(np.float32)
        is_forbidden = generator.random(cost.shape) < generator.random()
        cost[is_forbidden] = generator.choice([np.inf, -np.inf, np.nan], is_forbidden.sum())
        table, options = cost.tolist(), product(range(-1, cost.shape[1]), repeat=len(cost))
        expected = min(evaluate_matching(table, columns) for columns in options)
        assert evaluate_matching(table, solve_matrix(torch.from_numpy(cost), device).tolist()) == expected


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_assignment_of_an_empty_matrix_matches_nothing(shape, device):
    assert solve_matrix(torch.zeros(shape), device).tolist() == [-1] * shape[0]


def test_assignment_terminates_on_costs_near_the_float32_limit(device):
    cost = torch.tensor([[3e38, -3e38, 0], [-3e38, -3e38, 3e38], [-3e38, 3e38, 3e38]])
    assert solve_matrix(cost, device).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("cost", "offsets"), [(torch.zeros(3), torch.tensor([0, 3])), (torch.zeros(3, 3), torch.tensor(3))]
)
def test_assignment_rejects_wrong_shapes(cost, offsets):
    with pytest.raises(ak.InputError, match="cost must be"):
        ak.ops.solve_linear_assignment(cost, offsets)


def test_all_pairs_equal_the_dense_formula_and_are_infinite_at_invalid_priors(device):
    def compute_score(pair, factor, offset):
        return pair.class_logit * factor + ak.ops.compute_giou_loss(pair) + offset + pair.prior_stride[..., 0]

    scene = make_scene(mask="random", counts=(2, 0, 3))
    objects, predictions = scene.objects, scene.predictions
    factor, offset = torch.rand_like(predictions.logits), torch.rand(scene.shape)
    inputs = {"factor": ak.ops.PerClass(factor.to(device)), "offset": ak.ops.PerPrior(offset.to(device))}
    actual = ak.ops.evaluate_all_pairs(move_scene(scene, device), compute_score, **inputs)
    expected = (predictions.logits * factor)[objects.image, :, objects.labels] + offset[objects.image]
    expected += (
        1 - giou(predictions.boxes[objects.image], objects.boxes[:, None]) + scene.grid.prior_strides[:, 0]
    )
    torch.testing.assert_close(actual.cpu(), expected.where(scene.valid[objects.image], torch.inf))


@pytest.mark.parametrize("iterations", [1, 23])
def test_sinkhorn_equals_the_dense_log_domain_loop(iterations, device):
    generator = torch.Generator().manual_seed(0)
    log_kernel = torch.rand(4, 9, generator=generator, dtype=torch.float64) * -300
    log_kernel[1:, ::3] = -torch.inf
    supply, demand = torch.tensor([3.0, 1, 2, 3]).double(), torch.ones(9).double()
    f = initial = torch.tensor([0.0, -1e4, 2, 0]).double()
    for _ in range(iterations):
        g = demand.log() - (log_kernel + f[:, None]).logsumexp(0)
        f = supply.log() - (log_kernel + g).logsumexp(1)
    indices = torch.cartesian_prod(torch.arange(4), torch.arange(9)).T
    arguments = [x.to(device) for x in (log_kernel.flatten(), indices, supply, demand)]
    actual = ak.ops.solve_sinkhorn(*arguments, iterations, initial.to(device))
    torch.testing.assert_close([x.cpu() for x in actual], [f, g], rtol=0, atol=1e-9)


def test_mixture_equals_scikit_learn_and_ignores_padding(device):
    generator, counts = torch.Generator().manual_seed(0), [45, 2, 17, 0, 1, 33, 6]
    samples = (torch.rand(len(counts), 45, generator=generator) ** 2 * 4).sort().values.double()
    mask = torch.arange(45) < torch.tensor(counts)[:, None]
    samples[-1, 2] = torch.nan  # This row must terminate, and must not affect the others.
    log_density = ak.ops.fit_gaussian_mixture(
        samples.where(mask, torch.nan).to(device), mask.to(device)
    ).cpu()
    assert log_density[:, 4, 0].isfinite().all()
    for row in (0, 1, 2, 5):
        component, expected = fit_mixture(samples[row, : counts[row]])
        actual = log_density[:, row, : counts[row]]
        assert actual.argmax(0).tolist() == component.tolist()
        torch.testing.assert_close(actual.logsumexp(0), torch.from_numpy(expected), rtol=0, atol=1e-8)
