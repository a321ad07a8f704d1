"""Runs a method beside its oracle."""

from functools import partial

import torch

import assignkit as ak
from tests.oracles import create_oracle
from tests.oracles.formulas import iou
from tests.reference import assert_relative
from tests.scenes import get_outputs, map_outputs, move_scene

SOFT = [name for name in ak.list_methods() if ak.create_assigner(name).soft]
ORIENTED = [name for name in ak.list_methods() if ak.create_assigner(name).supports_oriented]
HARD = [name for name in ak.list_methods() if name not in SOFT]


def get_learned_parameters(loss):
    return {name: parameter for name, parameter in loss.named_parameters() if parameter.requires_grad}


def differentiate_loss(loss, scene, parameters=None):
    """The loss terms, and the gradient of their sum at each output and parameter: 0 where it has none."""
    scene = map_outputs(scene, lambda output: output.detach().requires_grad_())
    if parameters is None:
        parameters = get_learned_parameters(loss)
    leaves, terms = get_outputs(scene) | parameters, loss(scene)
    gradients = torch.autograd.grad(sum(terms.values()), list(leaves.values()), materialize_grads=True)
    return {name: term.detach() for name, term in terms.items()}, dict(zip(leaves, gradients, strict=True))


def assert_same_values(actual, expected, tolerance=1e-4):
    """For the results of `differentiate_loss`."""
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert actual_value.keys() == expected_value.keys()
        for name in actual_value:
            try:
                assert_relative(actual_value[name], expected_value[name], tolerance)
            except AssertionError:
                worst = (actual_value[name].cpu() - expected_value[name].cpu()).abs().max()
                raise AssertionError(
                    f"{name} is off by {worst:.3g} of {expected_value[name].abs().max():.3g}"
                ) from None


def assert_same_assignment(actual, expected):
    wrong = (actual.matched.cpu() != expected.matched.cpu()).nonzero()
    assert not len(wrong), [
        f"image {b}, prior {n}: {actual.matched[b, n]}, not {expected.matched[b, n]}"
        for b, n in wrong[:5].tolist()
    ]
    torch.testing.assert_close(actual.quality.cpu(), expected.quality.cpu(), atol=1e-4, rtol=0)


def get_pair_weights(assignment):
    """(G, N) each pair's weight, and -1 where there is no pair."""
    pairs, scene = assignment.pairs, assignment.scene
    weights = torch.full((len(scene.objects), scene.shape[1]), -1.0)
    weights[pairs.owner.cpu(), pairs.prior.cpu()] = assignment.weight.cpu()
    assert (weights >= 0).sum() == len(pairs)
    return weights


def assert_soft_assignment(actual, oracle, scene):
    """Which of two nearly equal weights is heavier is rounding, so the weights are compared pair by pair,
    and `matched` is held to the heaviest of them."""
    weights, expected = get_pair_weights(actual), oracle(scene)
    assert torch.equal(actual.matched.cpu().clamp(max=0), expected.matched.clamp(max=0))
    torch.testing.assert_close(actual.quality.cpu(), expected.quality, atol=1e-4, rtol=0)
    for matched, image in zip(actual.matched.cpu(), oracle.split_images(scene), strict=True):
        members, weight, _ = oracle.compute_weights(image)
        own = weights[image.rows][:, image.index]
        torch.testing.assert_close(own, weight.float().masked_fill(~members, -1), atol=1e-5, rtol=1e-4)
        if members.any():
            assert torch.equal(
                matched[image.index][members.any(0)], image.rows[own.argmax(0)][members.any(0)]
            )


def adopt_equal_matching(actual, oracle, scene):
    """Optima of equal cost are the solver's choice, so one of the oracle's size and total cost replaces it."""
    expected = oracle(scene)
    for i, image in enumerate(oracle.split_images(scene)):
        cost = oracle.compute_cost(image).detach()
        actual_value, expected_value = (
            result.matched.cpu()[i, image.index] == image.rows[:, None] for result in (actual, expected)
        )
        assert actual_value.sum() == expected_value.sum()
        assert actual_value.sum(1).le(oracle.repeat * oracle.groups).all()
        assert abs(cost[actual_value].sum() - cost[expected_value].sum()) < 1e-4
        expected.matched[i, image.index] = actual.matched.cpu()[i, image.index]
        expected.quality[i, image.index] = actual_value.any(0).float()
    return expected


def adopt_equal_suppliers(actual, oracle, scene):
    """Rows of the plan are flat near their peaks. Within 1e-5 of the best supplier is a matter of rounding."""
    expected = oracle(scene)
    for i, image in enumerate(oracle.split_images(scene)):
        actual_value = actual.matched.cpu()[i, image.index]
        differs = (actual_value != expected.matched[i, image.index]).nonzero()[:, 0]
        if len(differs):
            plan = oracle.compute_log_plan(image).detach()[:, differs]
            chosen = torch.cat(
                [actual_value[differs] == image.rows[:, None], actual_value[None, differs] < 0]
            )
            assert ((plan.amax(0) - (plan * chosen).sum(0)) < 1e-5).all()
            overlaps = iou(image.boxes, image.predicted[differs]).detach()
            expected.matched[i, image.index[differs]] = actual_value[differs]
            expected.quality[i, image.index[differs]] = (overlaps * chosen[:-1]).sum(0)
    return expected


def assert_like_oracle(name, scene, state=None, device="cpu", **options):
    """In assignment, loss and gradient. Parameters are set to `state`, or moved off their starting values."""
    loss = ak.create_loss(name, scene.predictions.num_classes, **options)
    generator, copies = torch.Generator().manual_seed(0), {}
    for key, parameter in get_learned_parameters(loss).items():
        parameter.data += 0.8 * torch.rand(parameter.shape, generator=generator) - 0.4
        if state:
            parameter.data[:] = torch.tensor(state[key])
        copies[key] = parameter.detach().clone().requires_grad_()
    oracle = create_oracle(name, **options, **{key.split(".")[-1]: copy for key, copy in copies.items()})
    device_scene = move_scene(scene, device)
    actual, dense_loss = loss.to(device).assign(device_scene), oracle.loss
    if name in SOFT:
        assert_soft_assignment(actual, oracle, scene)
    else:
        solvers = {
            "hungarian": adopt_equal_matching,
            "poto": adopt_equal_matching,
            "ota": adopt_equal_suppliers,
        }
        expected = solvers[name](actual, oracle, scene) if name in solvers else oracle(scene)
        assert_same_assignment(actual, expected)
        dense_loss = partial(oracle.loss, result=expected)
    assert_same_values(differentiate_loss(loss, device_scene), differentiate_loss(dense_loss, scene, copies))


def run_method(name, scene, device="cpu", **options):
    """The assignment, and the loss terms and gradients."""
    loss = ak.create_loss(name, scene.predictions.num_classes, **options).to(device)
    scene = move_scene(scene, device)
    return loss.method(scene), differentiate_loss(loss, scene)


def assert_same_run(actual, expected, tolerance=1e-5):
    assert_same_assignment(actual[0], expected[0])
    assert_same_values(actual[1], expected[1], tolerance)


def assert_finite(values):
    for part in values:
        assert [name for name, value in part.items() if not value.isfinite().all()] == []
