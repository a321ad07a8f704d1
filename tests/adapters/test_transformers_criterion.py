import pytest
import torch
import transformers
from transformers.loss import loss_for_object_detection, loss_rt_detr

import assignkit as ak
from assignkit.adapters.transformers import Criterion
from assignkit.losses.matched_class_loss import CLASS_LOSSES
from tests.adapters.frameworks import (
    CLASS_COUNT,
    DETR_NAMES,
    assert_finite_gradients,
    assert_same_step,
    assert_unchanged_by_attach,
    compute_losses,
    create_batch,
    create_detr,
    load_real_batch,
    run_example,
    run_step,
)

SMALL = create_batch(counts=(5, 0, 3), size=(64, 64))
VERSIONS = rf"transformers {transformers.__version__}.*assignkit \S+ expects"


@pytest.mark.parametrize("name", [*DETR_NAMES, "ConditionalDetr", "DabDetr", "RTDetrV2"])
@pytest.mark.slow(keep="Detr|DeformableDetr|RTDetr|DFine")
def test_native_loss_matches_framework(name):
    images, targets = create_batch(2, (3, 1), (64, 64))
    targets[0]["boxes"] = torch.tensor([[1.0, 9, 63, 11], [30, 1, 31, 62], [5, 5, 7, 7]])
    assert_unchanged_by_attach(
        create_detr(name), [SMALL, create_batch(1, (0, 0), (64, 64)), (images, targets)]
    )


@pytest.mark.parametrize("name", ["Detr", "DFine"])
def test_native_loss_matches_framework_on_real_images(name, shared):
    assert_unchanged_by_attach(create_detr(name), [load_real_batch(shared, 0, size=(96, 128))])


@pytest.mark.parametrize("name", ["Detr", "Deimv2", "RfDetr"])
def test_native_loss_matches_framework_in_evaluation_and_is_close_under_autocast(name):
    model = create_detr(name).eval()
    expected, rounded = run_step(model, SMALL), run_step(model, SMALL, torch.bfloat16)[0]["loss"]
    handle = ak.attach(model)
    assert_same_step(run_step(model, SMALL), expected)
    assert float(assert_finite_gradients(model, SMALL, torch.bfloat16)["loss"]) == pytest.approx(
        float(rounded), rel=0.02
    )
    assert handle.objects == 0


def test_native_loss_follows_the_config_and_takes_zero_area_and_surplus_boxes():
    images, targets = create_batch(2, (35, 2), (64, 64))
    targets[1]["boxes"][0, 2] = targets[1]["boxes"][0, 0]
    assert_unchanged_by_attach(create_detr("Detr", class_cost=3, auxiliary_loss=False), [(images, targets)])
    for name, settings in [
        ("RTDetr", {"matcher_alpha": 0.6, "matcher_gamma": 1.0, "focal_loss_gamma": 1.5}),
        ("RTDetr", {"use_focal_loss": False, "auxiliary_loss": False}),
        ("Deimv2", {"use_dense_one_to_one": False, "mal_alpha": 0.5, "num_denoising": 0}),
    ]:
        assert_unchanged_by_attach(create_detr(name, **settings), [SMALL])


@pytest.mark.parametrize(("name", "group_count"), [("Detr", 1), ("DFine", 1), ("LwDetr", 3)])
def test_hungarian_equals_the_native_matcher(name, group_count):
    model = create_detr(name)
    expected = run_step(model, SMALL)
    handle = ak.attach(model, "hungarian")
    assert_same_step(run_step(model, SMALL), expected)
    torch.testing.assert_close(handle.scene.objects.boxes, torch.cat([image["boxes"] for image in SMALL[1]]))
    handle = ak.attach(model, repeat=2)
    assert_finite_gradients(model, SMALL)
    assert handle.assignment.positives.tolist() == [2 * group_count] * 8


@pytest.mark.parametrize(
    ("name", "term"), [("Detr", "loss_ce"), ("DFine", "loss_vfl"), ("RfDetr", "loss_ce")]
)
def test_class_loss_equals_that_of_hungarian(name, term):
    model = create_detr(name)
    for class_loss, (weight, _, _) in CLASS_LOSSES.items():
        handle = ak.attach(
            model, class_loss=class_loss, cost="stable" if class_loss == "stable" else "standard"
        )
        actual = assert_finite_gradients(model, SMALL)[term] * (weight if term == "loss_ce" else 1)
        options = vars(handle.loss.method)
        weight = weight / options["class_weight"]  # With the framework's loss, it weights only the cost.
        expected = weight * ak.create_loss("hungarian", CLASS_COUNT, **options)(handle.scene)["cls"]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_changed_matcher_is_observed(monkeypatch):
    class Reversed(loss_rt_detr.RTDetrHungarianMatcher):
        def forward(self, outputs, targets):
            return super().forward(outputs | {"logits": -outputs["logits"]}, targets)

    monkeypatch.setattr(loss_rt_detr, "RTDetrHungarianMatcher", Reversed)
    model = create_detr("RTDetr")
    expected = run_step(model, SMALL)
    with pytest.warns(UserWarning, match=f"{VERSIONS}.*only observes") as messages:
        handle = ak.attach(model)
    assert_same_step(run_step(model, SMALL), expected, 0)
    assert len(messages) == 1 and handle.assignment.positives.tolist() == [1] * 8
    with pytest.warns(UserWarning, match="loss replaces it"):
        handle = ak.attach(model, "hungarian")
    assert compute_losses(model, *SMALL)["loss"] != expected[0]["loss"]


def test_added_argument_is_observed_or_raises():
    def compute_loss(*args, scale=2):
        total, *rest = loss_for_object_detection.ForObjectDetectionLoss(*args)
        return scale * total, *rest

    model = create_detr("Detr")
    model.loss_function = compute_loss
    expected = run_step(model, SMALL)
    with pytest.raises(ak.InputError, match=f"{VERSIONS}.*scale"):
        ak.attach(model, "hungarian")
    with pytest.warns(UserWarning, match="only observes"):
        handle = ak.attach(model)
    assert_same_step(run_step(model, SMALL), expected, 0)
    assert handle.objects == 8


def test_criterion_installed_by_hand_equals_attach():
    model, attached = create_detr("DFine"), create_detr("DFine")
    ak.attach(attached, class_loss="matchability")
    model.loss_function = Criterion(model, class_loss="matchability")
    assert_same_step(run_step(model, SMALL), run_step(attached, SMALL))


def test_unsupported_input_raises():
    model = create_detr("DeformableDetr")
    for name in set(ak.list_methods()) - {"hungarian"}:
        with pytest.raises(ak.InputError, match=r"cannot be attached.*[gG]rid"):
            ak.attach(model, name)
    for options, reason in [
        ({"weighting": "swn"}, "swn"),
        ({"no_object": 0.5}, "no_object belongs to its own loss"),
        ({"groups": 7}, "groups=7"),
    ]:
        with pytest.raises(ak.InputError, match=reason):
            ak.attach(model, "hungarian", **options)
    with pytest.raises(ak.InputError, match="DetrModel is not supported"):
        ak.attach(model.model)


def test_documented_example_runs():
    assert run_example("transformers")["handle"].assignment.positives.tolist() == [1]
