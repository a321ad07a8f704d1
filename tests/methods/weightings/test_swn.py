"""The Sample Weighting Network against a dense evaluation, its limiting cases, and its fixed points."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

import assignkit as ak
from assignkit.methods.weightings import WEIGHTINGS, SamplerConfig, StageSpec
from assignkit.methods.weightings.swn import SWN, WeightNetwork
from assignkit.models.rcnn.losses import ROI_STDS, RoIAssigner
from tests.methods.comparison import assert_same_values, differentiate_loss, get_learned_parameters
from tests.methods.recording import Recorder
from tests.methods.weightings.test_weightings import WEIGHTABLE_METHODS, create_targets
from tests.oracles.formulas import deltas, focal
from tests.scenes import get_outputs, make_scene, with_outputs


def randomize_weights(loss, seed=0):
    """Set weights with which many ReLUs change sign within the range of the losses, and h reaches the clamp."""
    torch.manual_seed(seed)
    for parameter in loss.parameters():
        parameter.data.normal_(std=0.17)
    return loss


def create_roi_loss(weighting, **options):
    assigner = RoIAssigner.from_threshold(0.5, **options)
    return WEIGHTINGS.create(weighting, {}).create_loss(
        assigner, 3, StageSpec(assigner.compute_loss_terms, SamplerConfig(4096, 0.25))
    )


def create_roi_scene():
    scene = make_scene(1, predictions="high")
    logits = torch.cat([scene.predictions.logits, scene.predictions.objectness[..., None]], 2)
    boxes = scene.predictions.boxes
    return replace(
        scene, priors=ak.Proposals(boxes + 1), predictions=ak.Predictions(logits, boxes, softmax=True)
    )


@pytest.mark.parametrize("name", WEIGHTABLE_METHODS)
def test_zero_clamp_equals_unweighted_loss(name):
    scene = make_scene(predictions="high", mask="padding")
    terms, gradients = differentiate_loss(
        randomize_weights(ak.create_loss(name, 3, weighting="swn:clamp=0")), scene, {}
    )
    assert terms.pop("weights") == 0
    assert_same_values((terms, gradients), differentiate_loss(ak.create_loss(name, 3), scene))


def test_zero_clamp_equals_unweighted_roi_loss():
    terms, gradients = differentiate_loss(
        randomize_weights(create_roi_loss("swn:clamp=0")), create_roi_scene(), {}
    )
    assert terms.pop("weights") == 0
    assert_same_values((terms, gradients), differentiate_loss(create_roi_loss("random"), create_roi_scene()))


def test_initial_network_equals_unweighted_loss():
    scene = make_scene()
    weighted, plain = (sum(ak.create_loss("maxiou", 3, weighting=w)(scene).values()) for w in ("swn", None))
    assert float(weighted.detach()) == pytest.approx(float(plain))


def run_network(network, inputs):
    """Return the unclamped (..., 2) h for (..., 7) `inputs`, from the layers of `network`."""
    branches = zip(network.first, network.second, inputs.split([1, 1, 1, 4], -1), strict=True)
    hidden = torch.cat([second(first(x).relu()).relu() for first, second, x in branches], -1)
    return network.output(network.joint(hidden).relu())


def compute_dense_terms(loss, targets, class_losses, probability, box_losses, valid_mask, normalizer):
    """Run the network on every prior, for (B, N) `class_losses` and (P, 4) `box_losses`."""
    swn, inputs = loss.weighting, torch.zeros(*class_losses.shape, 7)
    inputs[targets.positive] = torch.column_stack(
        [targets.iou, probability, class_losses[targets.positive], box_losses]
    ).float()
    inputs[..., 2] = class_losses
    inputs = inputs.detach() * torch.tensor([swn.iou, swn.probability, swn.class_loss, *[swn.box_loss] * 4])
    h = run_network(loss.network, inputs).clamp(-swn.clamp, swn.clamp).double()
    class_h, box_h = h[..., 0] * (swn.weights != "box"), h[targets.positive][:, 1] * (swn.weights != "class")
    groups = (
        [targets.positive, valid_mask & ~targets.positive] if loss.smoothing == "by_sign" else [valid_mask]
    )
    smoothed = class_h if loss.smoothing == "none" else sum(group * class_h[group].mean() for group in groups)
    return {
        "cls": (class_losses / smoothed.exp()).sum() / normalizer,
        "bbox": (box_losses.sum(1) / box_h.exp()).sum() / normalizer,
        "weights": swn.class_penalty * sum(class_h[group].mean() for group in groups)
        + swn.box_penalty * box_h.mean(),
    }


@pytest.mark.parametrize(
    "options",
    [
        "clamp=2",
        "clamp=0.3",
        "smoothing=by_sign,class_penalty=0.25,box_penalty=0.35",
        "smoothing=none,clamp=0.5",
        "weights=class,iou=false,box_loss=false",
        "weights=box,probability=false,class_loss=false",
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_one_stage_loss_matches_dense_evaluation(options, seed):
    loss = randomize_weights(ak.create_loss("maxiou", 3, weighting=f"swn:{options}"), seed)

    def compute_expected(scene):
        targets = create_targets("maxiou", scene)
        anchors, class_losses = (
            targets.gather_priors("anchors"),
            focal(targets.logits, targets.one_hot).sum(2) * targets.loss_mask,
        )
        box_losses = (
            deltas(targets.predicted, anchors, [1] * 4) - deltas(targets.boxes, anchors, [1] * 4)
        ).abs()
        return compute_dense_terms(
            loss,
            targets,
            class_losses,
            targets.logits.sigmoid()[targets.one_hot > 0],
            box_losses,
            scene.valid,
            targets.count,
        )

    scene = make_scene(seed, "anchors", predictions="high", mask="padding")
    assert_same_values(
        differentiate_loss(loss, scene),
        differentiate_loss(compute_expected, scene, get_learned_parameters(loss)),
        5e-4,
    )


def test_roi_loss_matches_dense_evaluation():
    loss = randomize_weights(create_roi_loss("swn", beta=0))

    def compute_expected(scene):
        targets = create_targets("maxiou", scene, loss.method(scene))
        labels = torch.where(targets.positive, targets.one_hot.argmax(2), 3)
        anchors, class_losses = (
            targets.gather_priors("anchors"),
            cross_entropy(targets.logits.mT, labels, reduction="none"),
        )
        box_losses = (
            deltas(targets.predicted, anchors, ROI_STDS) - deltas(targets.boxes, anchors, ROI_STDS)
        ).abs()
        return compute_dense_terms(
            loss,
            targets,
            class_losses,
            targets.logits.softmax(2)[targets.one_hot > 0],
            box_losses,
            targets.loss_mask,
            scene.slot_count,
        )

    scene = create_roi_scene()
    assert_same_values(
        differentiate_loss(loss, scene),
        differentiate_loss(compute_expected, scene, get_learned_parameters(loss)),
        5e-4,
    )


@pytest.mark.parametrize("stage_count", [1, 2])
@pytest.mark.slow
def test_weights_converge_to_their_fixed_points(stage_count):
    """Four of eight priors are positive, each with another box loss."""
    torch.manual_seed(0)
    corners = 100.0 * torch.arange(8)[:, None] + torch.tensor([0, 0, 50, 50])
    objects = ak.Objects(corners[:4], torch.zeros(4).long(), torch.zeros(4).long(), 1)
    box_losses = torch.tensor([0.25, 0.5, 1, 2])
    errors = torch.cat([box_losses, torch.zeros(4)])[None, :, None].expand(1, 8, 4) / 4
    predictions = ak.Predictions(
        torch.zeros(1, 8, 2 + stage_count), corners[None], deltas=errors, softmax=stage_count == 2
    )
    scene = ak.Scene(objects, ak.Proposals(corners[None]), predictions)
    loss = (
        ak.create_loss("maxiou", 3, weighting="swn") if stage_count == 1 else create_roi_loss("swn", beta=0)
    )
    optimizer, steps = loss.create_optimizer(), 200
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.Adam, 1e-3)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 6e-3 * (1 - step / steps)
        optimizer.zero_grad()
        terms = loss(scene)
        sum(terms.values()).backward()
        optimizer.step()
    weights = loss.assign(scene).terms["box weight"]
    torch.testing.assert_close(
        weights, 0.5 * (1 if stage_count == 1 else 8 / 4) / box_losses, rtol=0.05, atol=0
    )
    # At the optimum, each group's weighted class loss equals its penalty factor.
    assert float(terms["cls"].detach()) == pytest.approx(0.5 * stage_count, rel=0.05)
    assert float(loss.report["box_weight_spread"]) == pytest.approx(
        float(weights.std(correction=0)), rel=0.01
    )
    assert loss.report["box_clamped"] == loss.report["class_clamped"] == 0


def test_clamped_fraction_is_reported():
    loss = ak.create_loss("maxiou", 3, weighting="swn")
    loss.network.output.bias.data[:] = 3
    loss(make_scene())
    assert loss.report["box_clamped"] == loss.report["class_clamped"] == 1


def test_memory_excludes_hidden_layers_of_all_anchors():
    scene = make_scene(layout="large", counts=(5, 3))
    with Recorder() as recorder:
        differentiate_loss(randomize_weights(ak.create_loss("maxiou", 3, weighting="swn")), scene)
    assert recorder.largest < 16 * scene.slot_count


def test_nan_logit_gives_nan_loss():
    scene = make_scene()
    logits = scene.predictions.logits.clone()
    logits[1, 5] = torch.nan
    assert randomize_weights(ak.create_loss("maxiou", 3, weighting="swn"))(
        with_outputs(scene, logits=logits)
    )["cls"].isnan()


def test_tal_weights_do_not_depend_on_batch_size():
    def compute_gradient(batch_size):
        loss, scene = randomize_weights(ak.create_loss("tal", 3, weighting="swn")), make_scene(counts=(5,))
        objects = ak.Objects.from_list(
            [{"boxes": scene.objects.boxes, "labels": scene.objects.labels}] * batch_size
        )
        predictions = ak.Predictions(
            **{name: torch.cat([x] * batch_size) for name, x in get_outputs(scene).items()}
        )
        gradients = differentiate_loss(loss, replace(scene, objects=objects, predictions=predictions))[1]
        return gradients["network.output.bias"] / batch_size

    torch.testing.assert_close(compute_gradient(4), compute_gradient(1), rtol=1e-4, atol=1e-5)


def test_only_mask_branch_keeps_default_initialization():
    torch.manual_seed(0)
    network = WeightNetwork(SWN(), has_masks=True)
    mask_layers = [network.first[-1], network.second[-1]]
    for layer in (module for module in network.modules() if isinstance(module, torch.nn.Linear)):
        if layer in mask_layers:
            assert layer.weight.std().item() == pytest.approx((3 * layer.in_features) ** -0.5, rel=0.2)
            assert layer.bias.any()
        else:
            assert layer.weight.std().item() == pytest.approx(1e-4, rel=0.3)
            assert not layer.bias.any()


@pytest.mark.parametrize("smoothing", ["all", "by_sign", "none"])
@pytest.mark.parametrize("default_dtype", [torch.float32, torch.float64])
def test_float64_network_matches_float32(smoothing, default_dtype):
    scene, weighting = make_scene(predictions="high"), f"swn:smoothing={smoothing}"
    reference = randomize_weights(ak.create_loss("maxiou", 3, weighting=weighting))
    expected = sum(reference(scene).values())
    expected.backward()
    torch.set_default_dtype(default_dtype)
    try:
        loss = ak.create_loss("maxiou", 3, weighting=weighting)
        loss = loss.double() if default_dtype == torch.float32 else loss
        loss.load_state_dict(reference.state_dict())
        actual = sum(loss(scene).values())
        actual.backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    gradient, expected_gradient = (each.network.output.weight.grad for each in (loss, reference))
    torch.testing.assert_close(gradient, expected_gradient.double(), rtol=1e-3, atol=1e-5)
