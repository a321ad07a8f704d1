"""The two-stage models: their scenes, gradients and inference, and the methods and weightings that they accept."""

import pytest
import torch

import assignkit as ak
from assignkit.models import DetectConfig, ModelSpec, NetworkConfig, create_model, create_model_method
from assignkit.models.rcnn.config import RcnnConfig
from tests.methods.comparison import HARD

NETWORK_SETTINGS = {
    "backbone": "test_resnet",
    "pretrained": False,
    "channels": 8,
    "depth": 1,
    "anchor_octaves": 1,
}
SMALL_SETTINGS = {"batch": 24, "hidden": 16, "pooled": 3, "mask_pooled": 4, "mask_channels": 8, "jittered": 6}
BOXES = torch.tensor([[8.0, 8, 50, 60], [30, 10, 90, 40], [0, 0, 20, 20], [5, 5, 11, 11], [9, 9, 9, 30]])
SIZES = torch.tensor([[64, 96], [60, 70], [64, 96]])


def create_rcnn(name, method="maxiou", weighting=None, strides=(8, 16, 32, 64), **settings):
    torch.manual_seed(0)
    network = NetworkConfig(strides=strides, **NETWORK_SETTINGS)
    method_spec, config = (
        create_model_method(name, method, weighting),
        RcnnConfig(**SMALL_SETTINGS | settings),
    )
    model = create_model(name, ModelSpec(method=method_spec, num_classes=3, network=network, rcnn=config))
    return model, model.create_loss(method_spec, 3)


def create_batch(count=5):
    """Include an ignore region, a tiny and a degenerate box, an image without objects and one without proposals."""
    columns = [BOXES, torch.tensor([2, 1, 0, 0, 1]), torch.tensor([0, 0, 1, 1, 0])]
    ignore, masks = torch.arange(count) == 2, torch.ones(count, 6, 6, dtype=torch.bool)
    objects = ak.Objects(*(column[:count] for column in columns), 3, ignore, masks)
    proposals = torch.stack([BOXES[:4] + 2, torch.zeros(4, 4), BOXES[:4]])
    return torch.randint(255, (3, 3, 64, 96), dtype=torch.uint8), SIZES, objects, 0.5, proposals


CASES = [
    *[("faster-rcnn", weighting) for weighting in ("random", "ohem", "kl", "swn")],
    *[(name, weighting) for name in ("mask-rcnn", "fast-rcnn", "iou-net") for weighting in ("ohem", "swn")],
]


@pytest.mark.parametrize(("name", "weighting"), CASES)
def test_gradients_are_finite_and_detections_are_valid(name, weighting):
    model, loss = create_rcnn(name, weighting=weighting, class_boxes=weighting in ("kl", "ohem"))
    keys = []
    for count, use_autocast in [(5, False), (0, False), (5, True)]:
        with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
            scenes = model(*create_batch(count))
        terms = loss.compute_stage_terms(scenes)
        parameters = [p for p in [*model.parameters(), *loss.parameters()] if p.requires_grad]
        assert all(
            gradient.isfinite().all() for gradient in torch.autograd.grad(sum(terms.values()), parameters)
        )
        keys.append(list(terms))
    assert keys[0] == keys[1]
    assert ("roi.mask" in terms) == (name == "mask-rcnn")
    assert bool(loss.report) == (loss.create_optimizer() is not None) == (weighting == "swn")
    assert not any("network" in key for key in model.state_dict())

    images, sizes, *_, proposals = create_batch()
    with torch.inference_mode():
        detections = model.eval().detect(images, sizes, DetectConfig(), 7, proposals)
    assert [len(each) for each in detections] == [7, 0 if name == "fast-rcnn" else 7, 7]
    for each, (height, width) in zip(detections, sizes.tolist(), strict=True):
        assert ((each.boxes >= 0) & (each.boxes <= torch.tensor([width, height] * 2) + 1e-3)).all()
        assert (each.scores.diff() <= 0).all()
        assert each.masks.shape == (7, 8, 8) if name == "mask-rcnn" else each.masks is None
    assert not any(map(len, model.detect(images, sizes, DetectConfig(min_score=1), 7, proposals)))


@pytest.mark.parametrize("method", HARD)
def test_rpn_accepts_every_hard_method(method):
    model, loss = create_rcnn("faster-rcnn", method, "ohem")
    scenes = model(*create_batch())
    assert loss.get_stage("rpn").assign(scenes["rpn"]).unassigned.tolist() == [False] * 4 + [True]
    assert sum(loss.compute_stage_terms(scenes).values()).isfinite()


def test_maxiou_defaults_to_rpn_thresholds():
    plain, given = (
        create_rcnn("faster-rcnn", text)[1].get_stage("rpn").method for text in ("maxiou", "maxiou:high=0.6")
    )
    assert (plain.high, plain.low, plain.min_iou, given.high, given.low) == (0.7, 0.3, 0.3, 0.6, 0.3)


def test_roi_stage_has_sample_count_and_includes_ground_truth():
    model, loss = create_rcnn("faster-rcnn")
    scene = model(*create_batch())["roi"]
    assignment = loss.assign(scene)
    assert assignment.unassigned.tolist() == [False] * 4 + [True]
    assert (assignment.matched >= -1).sum(1).tolist() == [24, 24, 24]
    assert ((assignment.matched >= 0).int().diff() <= 0).all()  # positives first


def test_ohem_keeps_rois_of_highest_loss():
    unsampled, sampled = (create_rcnn("faster-rcnn", weighting="ohem", batch=n)[0].eval() for n in (1000, 24))
    inputs = create_batch()
    losses = [
        -model(*inputs)["roi"].predictions.logits.log_softmax(2)[2, :, 3] for model in (unsampled, sampled)
    ]
    losses[0] = losses[0][unsampled(*inputs)["roi"].valid[2]]
    torch.testing.assert_close(losses[1].sort(descending=True).values, losses[0].topk(24).values)


@pytest.mark.parametrize(
    ("name", "method", "weighting", "pattern"),
    [
        ("faster-rcnn", "autoassign", None, "can use: atss, .*simota"),
        ("mask-rcnn", "maxiou", "focal", "can use: kl, ohem, random, swn"),
        ("iou-net", "maxiou", "kl", "can use: ohem, random, swn"),
        ("fast-rcnn", "atss", None, "can use maxiou"),
        ("retinanet", "freeanchor", "swn", "works with: atss"),
    ],
)
def test_unsupported_combination_error_lists_alternatives(name, method, weighting, pattern):
    with pytest.raises(ak.InputError, match=pattern):
        create_model_method(name, method, weighting)
