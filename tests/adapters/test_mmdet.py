import pytest
import torch

import tests.adapters.mmdet_without_ops  # noqa: F401

# isort: split
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.utils import register_all_modules
from mmengine import Config, ConfigDict, MessageHub
from mmengine.structures import InstanceData

import assignkit as ak
import assignkit.adapters.mmdet
from tests.adapters.frameworks import CLASS_COUNT, create_batch
from tests.manual import first_example

register_all_modules()

STRIDES = [8, 16, 32, 64]
SIZE = (128, 192)
METAS = [{"img_shape": size, "pad_shape": size} for size in (SIZE, SIZE, (64, 160))]
TARGETS = [*create_batch(0, (6, 0), SIZE)[1], *create_batch(2, (4,), (64, 160))[1]]
ONE_ANCHOR = {
    "type": "AnchorGenerator",
    "strides": STRIDES,
    "ratios": [1.0],
    "octave_base_scale": 8,
    "scales_per_octave": 1,
}
NINE_ANCHORS = ONE_ANCHOR | {"ratios": [0.5, 1.0, 2.0], "octave_base_scale": 4, "scales_per_octave": 3}
TOWER = {"num_classes": CLASS_COUNT, "in_channels": 32, "feat_channels": 32, "stacked_convs": 1}
SOFT = {"loss_cls": {"type": "QualityFocalLoss", "use_sigmoid": True}, "loss_bbox": {"type": "GIoULoss"}}
COSTS = [
    {"type": "ClassificationCost", "weight": 1.0},
    {"type": "BBoxL1Cost", "weight": 5.0, "box_format": "xywh"},
    {"type": "IoUCost", "weight": 2.0, "iou_mode": "giou"},
]

# Each head, mmdet's assigner for it, and the equal method.
HEADS = {
    "RetinaHead": (
        TOWER | {"anchor_generator": NINE_ANCHORS},
        {"type": "MaxIoUAssigner", "pos_iou_thr": 0.5, "neg_iou_thr": 0.4},
        {"method": "maxiou"},
    ),
    "RPNHead": (
        {"in_channels": 32, "feat_channels": 32, "anchor_generator": NINE_ANCHORS},
        {"type": "MaxIoUAssigner", "pos_iou_thr": 0.7, "neg_iou_thr": 0.3, "min_pos_iou": 0.3},
        {"method": "maxiou", "high": 0.7, "low": 0.3, "min_iou": 0.3},
    ),
    "ATSSHead": (
        TOWER | {"anchor_generator": ONE_ANCHOR, "loss_bbox": {"type": "GIoULoss"}},
        {"type": "ATSSAssigner", "topk": 9},
        {"method": "atss"},
    ),
    "YOLOXHead": (TOWER | {"strides": STRIDES}, {"type": "SimOTAAssigner"}, {"method": "simota-2021"}),
    "RTMDetHead": (
        TOWER
        | SOFT
        | {"anchor_generator": {"type": "MlvlPointGenerator", "offset": 0, "strides": STRIDES}}
        | {"bbox_coder": {"type": "DistancePointBBoxCoder"}},
        {"type": "DynamicSoftLabelAssigner", "topk": 13},
        {"method": "dsla"},
    ),
    "TOODHead": (
        TOWER | SOFT | {"anchor_generator": ONE_ANCHOR, "loss_cls": SOFT["loss_cls"] | {"activated": True}},
        {"type": "TaskAlignedAssigner", "topk": 13},
        {"method": "tood", "warmup": 0},
    ),
    "DETRHead": (
        {"num_classes": CLASS_COUNT, "embed_dims": 32, "loss_cls": {"type": "CrossEntropyLoss"}},
        {"type": "HungarianAssigner", "match_costs": COSTS},
        {"method": "hungarian", "scores": "softmax"},
    ),
}


def run_head(name, assigner, border=-1):
    """Return the head, and its losses and their gradients on seeded outputs."""
    hub = MessageHub.get_current_instance()
    hub.update_info_dict({"epoch": 1, "iter": 3, "max_iters": 4})
    train = {"assigner": assigner, "allowed_border": border, "pos_weight": -1, "initial_epoch": 0}
    train |= {"initial_assigner": {"type": "ATSSAssigner", "topk": 9}, "alpha": 1, "beta": 6}
    head = MODELS.build(ConfigDict(HEADS[name][0] | {"type": name, "train_cfg": train}))
    torch.manual_seed(0)
    if name == "DETRHead":
        outputs = leaves = [torch.randn(2, 3, 20, CLASS_COUNT + 1), torch.rand(2, 3, 20, 4)]
    else:
        anchors = 9 if name in ("RetinaHead", "RPNHead") else 1
        widths = [anchors * (1 if name == "RPNHead" else CLASS_COUNT), anchors * 4]
        widths += [1] if name in ("ATSSHead", "YOLOXHead") else []
        outputs = [[torch.rand(3, width, SIZE[0] // s, SIZE[1] // s) for s in STRIDES] for width in widths]
        if name == "RTMDetHead":
            outputs[1] = [3 * s * level for s, level in zip(STRIDES, outputs[1], strict=True)]
        if name == "TOODHead":  # its boxes are corners, in strides
            for level in outputs[1]:
                y, x = torch.meshgrid(*map(torch.arange, level.shape[2:]), indexing="ij")
                level.mul_(torch.tensor([-3, -3, 3, 3]).view(4, 1, 1)).add_(torch.stack([x, y, x, y]))
        leaves = [level for levels in outputs for level in levels]
    for leaf in leaves:
        leaf.requires_grad_()
    objects = [InstanceData(bboxes=t["boxes"], labels=t["labels"] * (name != "RPNHead")) for t in TARGETS]
    terms = {
        k: sum(v) if isinstance(v, list) else v
        for k, v in head.loss_by_feat(*outputs, objects, METAS).items()
    }
    return head, terms, torch.autograd.grad(sum(terms.values()), leaves, materialize_grads=True)


@pytest.mark.parametrize(("name", "border"), [*((name, -1) for name in HEADS), ("RPNHead", 0)])
def test_equal_method_gives_the_native_loss(name, border):
    _, native, replacement = HEADS[name]
    head, *result = run_head(name, {"type": "AssignKit", **replacement}, border)
    torch.testing.assert_close(result, run_head(name, native, border)[1:], rtol=1e-5, atol=1e-6)
    handle = getattr(head, "alignment_assigner", head.assigner).handle
    assert handle.objects >= 10
    assert isinstance(handle.scene.priors, ak.Grid) == (name != "DETRHead" and border < 0)


@pytest.mark.parametrize("name", ["ATSSHead", "RTMDetHead"])
def test_every_method_trains_or_is_rejected(name):
    supported = []
    for method in ak.list_methods():
        try:
            _, terms, _ = run_head(name, {"type": "AssignKit", "method": method, "min_positives": 1})
        except ak.InputError as error:
            assert str(error).startswith(f"{method} cannot")
            continue
        supported.append(method)
        assert all(value.isfinite() and value > 0 for value in terms.values()), method
    assert {"atss", "fcos", "maxiou"} <= set(supported) and ("ota" in supported) == (name == "RTMDetHead")


def test_proposals_get_their_overlaps_and_regions_are_ignored():
    proposals = InstanceData(priors=create_batch(4, (60,), SIZE)[1][0]["boxes"])
    objects = InstanceData(bboxes=TARGETS[0]["boxes"], labels=TARGETS[0]["labels"])
    replacement = TASK_UTILS.build({"type": "AssignKit", "method": "maxiou", "high": 0.3, "low": 0.2})
    native = TASK_UTILS.build({"type": "MaxIoUAssigner", "pos_iou_thr": 0.3, "neg_iou_thr": 0.2})
    actual, expected = (assigner.assign(proposals, objects, None) for assigner in (replacement, native))
    for field in ("gt_inds", "labels", "max_overlaps"):
        torch.testing.assert_close(getattr(actual, field), getattr(expected, field))
    whole_image = InstanceData(bboxes=torch.tensor([[0.0, 0, 200, 200]]))
    assert torch.equal(
        replacement.assign(proposals, objects, whole_image).gt_inds,
        actual.gt_inds.where(actual.gt_inds > 0, -1),
    )
    assert replacement.handle.objects == 12


def test_an_image_without_objects_is_background():
    anchors = InstanceData(priors=ak.Grid([(4, 6)], [8]).boxes)
    no_objects = InstanceData(bboxes=torch.zeros(0, 4), labels=torch.zeros(0, dtype=torch.int64))
    replacement, native = map(
        TASK_UTILS.build, [{"type": "AssignKit", "method": "maxiou"}, HEADS["RetinaHead"][1]]
    )
    actual, expected = (assigner.assign(anchors, no_objects, None) for assigner in (replacement, native))
    for field in ("gt_inds", "labels", "max_overlaps"):
        torch.testing.assert_close(getattr(actual, field), getattr(expected, field))
    assert replacement.handle.assignment.matched.tolist() == [[-1] * 24]


def test_unsupported_input_raises():
    for name, options, reason in [
        ("RetinaHead", {"method": "autoassign"}, "it is soft"),
        ("RetinaHead", {"method": "simota"}, "reads predictions"),
        ("TOODHead", {"method": "tal"}, "train_cfg has alpha=1"),
        ("DETRHead", {"method": "hungarian"}, "pass scores="),
    ]:
        with pytest.raises(ak.InputError, match=reason):
            run_head(name, {"type": "AssignKit", **options})
    with pytest.raises(ak.InputError, match="custom_imports"):
        ak.attach(run_head("ATSSHead", HEADS["ATSSHead"][1])[0])


def test_documented_example_runs(tmp_path):
    (tmp_path / "base.py").write_text(f"model = dict(train_cfg=dict(assigner={HEADS['RetinaHead'][1]}))")
    (tmp_path / "config.py").write_text("_base_ = 'base.py'\n" + first_example("hosts/mmdet.md"))
    head, *_ = run_head("ATSSHead", Config.fromfile(tmp_path / "config.py").model.train_cfg.assigner)
    assert head.assigner.handle.objects == 10
