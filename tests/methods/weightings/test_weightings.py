"""Each weighting against a dense formula, and the combinations of methods and weightings that are rejected."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torchvision.ops import sigmoid_focal_loss

import assignkit as ak
from tests.methods.comparison import HARD, assert_finite, assert_same_values, differentiate_loss
from tests.oracles import create_oracle
from tests.oracles.base import Targets
from tests.oracles.formulas import size, smooth_l1
from tests.scenes import make_scene, move_scene, with_ignore_regions, with_outputs
from tests.slow import MAIN_METHODS

WEIGHTABLE_METHODS = [name for name in HARD if ak.create_assigner(name).supports_weighting]


def add_variances(scene):
    return with_outputs(
        scene, log_variances=torch.randn(*scene.shape, 4, generator=torch.Generator().manual_seed(0))
    )


def create_targets(name, scene, assignment=None):
    oracle = create_oracle(name)
    return Targets(scene, assignment or oracle(scene), oracle.split_images(scene))


def assert_term_matches(loss, scene, term, compute_expected):
    assert_same_values(
        differentiate_loss(lambda s: {term: loss(s)[term]}, scene, {}),
        differentiate_loss(lambda s: {term: compute_expected(s)}, scene, {}),
    )


@pytest.fixture(scope="module")
def small_scenes():
    scenes = (
        with_ignore_regions(make_scene(1, "single", mask="padding", counts=(4, 0, 3))),
        make_scene(1, "single", counts=(0, 0)),
    )
    return [add_variances(scene) for scene in scenes]


@pytest.mark.parametrize("weighting", ["focal", "random:batch=8", "ohem", "kl", "swn", "swn:smoothing=none"])
@pytest.mark.parametrize("name", WEIGHTABLE_METHODS)
@pytest.mark.slow(keep=MAIN_METHODS)
def test_loss_is_finite_for_every_hard_method(name, weighting, small_scenes, device):
    loss = pickle.loads(pickle.dumps(ak.create_loss(name, 3, weighting=weighting, min_positives=1))).to(
        device
    )
    keys = []
    for scene in small_scenes:
        terms, gradients = differentiate_loss(loss, move_scene(scene, device))
        assert_finite((terms, gradients))
        keys.append(terms.keys())
    assert keys[0] == keys[1]


def test_focal_matches_torchvision():
    def compute_expected(scene):
        targets = create_targets("maxiou", scene)
        return (
            sigmoid_focal_loss(targets.logits, targets.one_hot, 0.4, 1.5)[targets.loss_mask].sum()
            / targets.count
        )

    loss = ak.create_loss("maxiou", 3, weighting="focal:alpha=0.4,gamma=1.5")
    assert_term_matches(loss, make_scene(layout="anchors"), "cls", compute_expected)


@pytest.mark.parametrize("name", ["tood", "dsla"])
def test_varifocal_matches_dense_formula(name):
    def compute_expected(scene):
        targets = create_targets(name, scene)
        weight = torch.where(targets.one_hot > 0, targets.soft, 0.75 * targets.logits.sigmoid() ** 2)
        return (weight * bce(targets.logits, targets.soft, reduction="none"))[
            targets.loss_mask
        ].sum() / targets.quality.sum().clamp(min=1)

    assert_term_matches(ak.create_loss(name, 3, weighting="varifocal"), make_scene(), "cls", compute_expected)


@pytest.mark.parametrize("weighting", ["random", "ohem"])
def test_sampled_class_loss_is_cross_entropy(weighting):
    loss = ak.create_loss("atss", 3, weighting=f"{weighting}:batch=40")

    def add_seed(function):
        return lambda scene: (torch.manual_seed(0), function(scene))[1]

    def compute_expected(scene):
        targets = create_targets("atss", scene, loss.assign(scene))
        assert targets.loss_mask.sum(1).tolist() == [40] * 3
        return bce(targets.logits, targets.one_hot, reduction="none")[targets.loss_mask].sum() / targets.count

    assert_term_matches(add_seed(loss), make_scene(), "cls", add_seed(compute_expected))


def test_kl_matches_dense_formula():
    def compute_expected(scene):
        targets = create_targets("maxiou", scene)
        log_variance, errors = (
            scene.predictions.log_variances[targets.positive],
            targets.predicted - targets.boxes,
        )
        return (
            smooth_l1(errors / size(targets.gather_priors("anchors")).repeat(1, 2), 1) / log_variance.exp()
            + log_variance / 2
        ).sum() / targets.count

    loss, scene = ak.create_loss("maxiou", 3, weighting="kl"), make_scene(layout="anchors")
    assert_term_matches(loss, add_variances(scene), "bbox", compute_expected)
    assert ak.create_method("maxiou", weighting="kl").head.variances
    with pytest.raises(ak.InputError, match="log_variances"):
        loss(scene)


@pytest.mark.parametrize(
    ("name", "weighting", "pattern"),
    [
        ("autoassign", "ohem", "takes none.*works with: atss, .*maxiou"),
        ("mal:variant=released", "swn", "takes none"),
        ("hungarian", "kl", "works with: atss"),
        ("maxiou", "varifocal", "takes focal, kl, ohem, random, swn.*works with: dsla, fcos"),
        ("maxiou", "ohm", "Did you mean 'ohem'"),
        ("maxiou", "swn:clmp=1", "Did you mean 'clamp'"),
    ],
)
def test_unsupported_combination_error_lists_alternatives(name, weighting, pattern):
    with pytest.raises(ak.InputError, match=pattern):
        ak.create_loss(name, 3, weighting=weighting)


def test_tood_warmup_applies_under_a_weighting():
    scene = replace(make_scene(), progress=0.1)
    weighted, plain = (ak.create_loss("tood", 3, weighting=w) for w in ("focal", None))
    assert_same_values(differentiate_loss(weighted, scene), differentiate_loss(plain, scene))
