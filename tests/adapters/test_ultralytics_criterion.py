import copy
import pickle

import pytest
import torch
import ultralytics
from ultralytics.models.utils.ops import HungarianMatcher
from ultralytics.nn import tasks
from ultralytics.utils.loss import BboxLoss, v8DetectionLoss
from ultralytics.utils.metrics import probiou
from ultralytics.utils.tal import TaskAlignedAssigner

import assignkit as ak
from assignkit.adapters.ultralytics import Criterion
from tests.adapters.frameworks import (
    ULTRALYTICS_HEADS,
    assert_finite_gradients,
    assert_same_step,
    assert_unchanged_by_attach,
    compute_losses,
    create_batch,
    create_ultralytics_network,
    load_real_batch,
    run_step,
)
from tests.losses.graph_emulation import emulate_replay

SMALL = create_batch(counts=(4, 0), size=(64, 96))
VERSIONS = rf"ultralytics {ultralytics.__version__}.*assignkit \S+ expects"


def create_thin_batch():
    images, targets = create_batch(1, (5,), (96, 544))
    boxes = [[3.0, 9, 300, 15], [20, 33, 530, 45], [9, 50, 520, 75], [5, 81, 400, 84], [50, 20, 50, 60]]
    return images, [targets[0] | {"boxes": torch.tensor(boxes)}]


@pytest.mark.parametrize("name", [*ULTRALYTICS_HEADS, "yolov8n", "yolov8n-obb"])
def test_native_loss_matches_framework(name, monkeypatch):
    def compute_in_float64(a, b, **options):  # In float32 it is off by 4e-5 on the rotated thin boxes.
        return probiou(a.double(), b.double(), **options).float()

    for module in ("loss", "tal"):
        monkeypatch.setattr(f"ultralytics.utils.{module}.probiou", compute_in_float64)
    batches = [create_batch(1, (6, 0), (96, 128)), create_batch(2, (0, 0), (64, 64)), create_thin_batch()]
    assert_unchanged_by_attach(create_ultralytics_network(name), batches)


@pytest.mark.parametrize("name", ["yolo11n", "yolo26"])
def test_native_loss_matches_framework_on_real_images(name, shared):
    assert_unchanged_by_attach(create_ultralytics_network(name), [load_real_batch(shared, 0)])


def test_native_loss_follows_gains_and_class_weights():
    model = create_ultralytics_network("yolo11")
    model.args.box, model.args.cls, model.args.dfl, model.class_weights = 3.0, 2.0, 0.5, torch.arange(1.0, 8)
    assert_unchanged_by_attach(model, [SMALL])
    with pytest.raises(ak.InputError, match="cls_pw"):
        ak.attach(model, "autoassign")


@pytest.mark.parametrize("name", ["yolo11", "yolo26"])
def test_native_loss_is_close_under_autocast(name):
    model = create_ultralytics_network(name)
    expected = run_step(model, SMALL, torch.bfloat16)[0]
    ak.attach(model)
    torch.testing.assert_close(
        assert_finite_gradients(model, SMALL, torch.bfloat16), expected, rtol=0.03, atol=0
    )


@pytest.mark.parametrize("method", ["maxiou", "simota"])
def test_fused_loss_equals_the_frameworks_loss_on_a_methods_assignment(method):
    class Subclass(v8DetectionLoss):  # keeps the framework's loss code
        pass

    model = create_ultralytics_network("yolo11")
    ak.attach(model, method, min_positives=1)
    fused = run_step(model, SMALL)
    model.criterion = Subclass(model)
    assert_same_step(run_step(model, SMALL), fused)


class WithArgument(TaskAlignedAssigner):
    def forward(self, pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt, anc_strides, scale=1):
        return super().forward(pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt, anc_strides)


class WithoutThinBoxRule(TaskAlignedAssigner):
    def widen_thin_boxes(self, wh, mask_gt):
        wh.clamp_(min=self.stride_val)
        return torch.zeros_like(wh[..., :1])


class WithoutTinyBoxRule(TaskAlignedAssigner):
    def widen_thin_boxes(self, wh, mask_gt):
        is_tiny, original = wh.amax(-1, keepdim=True) < 16, wh.clone()
        stride = super().widen_thin_boxes(wh, mask_gt)
        wh.copy_(original.where(is_tiny, wh))
        return stride


class WithOtherConflictRule(TaskAlignedAssigner):
    def select_highest_overlaps(self, mask_pos, overlaps, n_max_boxes, align_metric):
        return super().select_highest_overlaps(mask_pos, mask_pos * (2 - overlaps), n_max_boxes, align_metric)


@pytest.mark.parametrize("name", ["yolo11", "yolo26"])
@pytest.mark.parametrize(
    "assigner_class", [WithArgument, WithoutThinBoxRule, WithoutTinyBoxRule, WithOtherConflictRule]
)
def test_changed_assigner_is_observed(name, assigner_class, monkeypatch):
    monkeypatch.setattr(v8DetectionLoss, "assigner_class", assigner_class)
    model = create_ultralytics_network(name)
    expected = run_step(model, SMALL)
    with pytest.warns(UserWarning, match=f"{VERSIONS}.*only observes") as messages:
        handle = ak.attach(model)
        assert_same_step(run_step(model, SMALL), expected, 0)
    assert len(messages) == 1 and handle.objects == 4 and handle.assignment.positives.any()
    with pytest.raises(ak.InputError, match=VERSIONS):
        ak.attach(model, "simota" if assigner_class is WithArgument else None, min_positives=1)
    if assigner_class is not WithArgument:
        handle = ak.attach(model, "atss")
        assert assert_finite_gradients(model, SMALL) != expected[0] and not handle.first_stage.is_observer


def test_criterion_with_a_required_argument_is_observed_or_raises():
    class Changed(v8DetectionLoss):
        def get_assigned_targets_and_loss(self, preds, batch, scale):
            return super().get_assigned_targets_and_loss(preds, batch)

        def loss(self, preds, batch):
            return self.get_assigned_targets_and_loss(preds, batch, 2)[1:]

    model = create_ultralytics_network("yolo11")
    model.criterion = Changed(model)
    expected = run_step(model, SMALL)
    with pytest.raises(ak.InputError, match=f"{VERSIONS}.*scale"):
        ak.attach(model, "autoassign")
    with pytest.warns(UserWarning, match="only observes"):
        handle = ak.attach(model)
    assert_same_step(run_step(model, SMALL), expected, 0)
    assert handle.objects == 4


@pytest.mark.parametrize("is_set_first", [True, False])
def test_custom_box_loss_is_kept_with_a_method(is_set_first):
    class Doubled(BboxLoss):
        def forward(self, *args):
            return tuple(2 * term for term in super().forward(*args))

    model = create_ultralytics_network("yolo11")
    ak.attach(model, "atss")
    expected = compute_losses(model, *SMALL)
    model.criterion.bbox_loss = Doubled()
    if is_set_first:
        ak.attach(model, "atss")
    torch.testing.assert_close(
        compute_losses(model, *SMALL), expected | {0: 2 * expected[0], 2: 2 * expected[2]}
    )


def test_rtdetr_takes_hungarian_and_observes_a_changed_matcher():
    class Reversed(HungarianMatcher):
        def forward(self, pred_bboxes, pred_scores, gt_bboxes, gt_cls, gt_groups):
            return super().forward(pred_bboxes, -pred_scores, gt_bboxes, gt_cls, gt_groups)

    model, batch = create_ultralytics_network("rtdetr"), create_batch(counts=(2, 3), size=(64, 96))
    handle = ak.attach(model, "hungarian", repeat=2)
    assert_finite_gradients(model, batch)
    assert handle.assignment.positives.tolist() == [2] * 5
    torch.testing.assert_close(handle.scene.objects.boxes, torch.cat([image["boxes"] for image in batch[1]]))
    with pytest.raises(ak.InputError, match="no grid"):
        ak.attach(model, "simota")
    ak.detach(model)
    model.criterion.matcher = Reversed()
    expected = run_step(model, batch)
    with pytest.warns(UserWarning, match="only observes"):
        handle = ak.attach(model)
    assert_same_step(run_step(model, batch), expected, 0)
    assert handle.assignment.positives.tolist() == [1] * 5


@pytest.mark.parametrize("name", ["yolo11", "yolo26-pose", "rtdetr"])
def test_criterion_installed_by_hand_equals_attach(name):
    model, attached = create_ultralytics_network(name), create_ultralytics_network(name)
    ak.attach(attached, "hungarian", repeat=2)
    model.criterion = Criterion(model, "hungarian", repeat=2)
    assert_same_step(run_step(model, SMALL), run_step(attached, SMALL))
    assert model.criterion.handle.objects == 4


def test_attach_changes_no_weights_and_no_random_state():
    model = create_ultralytics_network("yolo26-pose")
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        ak.attach(model, "simota")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_every_method_and_weighting_trains():
    model = create_ultralytics_network("yolo11")
    with torch.no_grad():
        outputs = model(SMALL[0])
    leaves = [outputs[name].requires_grad_() for name in ("boxes", "scores")]
    model.predict = lambda images: outputs
    for name, weighting in [
        *((name, None) for name in ak.list_methods() if name != "yolov5"),
        ("maxiou", "swn"),
    ]:
        handle = ak.attach(model, name, weighting=weighting, min_positives=1)
        handle.progress = 0.5
        gradients = torch.autograd.grad(sum(compute_losses(model, *SMALL).values()), leaves)
        assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients), name
        assert (handle.objects, handle.unassigned) == (4, 0), name
        if name == "maxiou":
            ignored = handle.assignment.matched == -2
            assert ignored.any() and not gradients[1].mT[ignored].any()


def test_feature_transform_reaches_the_head():
    model, losses = create_ultralytics_network("yolo11"), []
    for depression in ("none", "constant"):
        ak.attach(model, "mal", depression=depression).progress = 0.5
        losses.append(sum(compute_losses(model, *SMALL).values()))
    assert losses[0] != losses[1] and not model.model[-1]._forward_pre_hooks


@pytest.mark.parametrize("name", ["yolo26", "yolo26-seg", "yolo26-pose"])
def test_each_of_two_heads_has_its_own_method(name):
    model = create_ultralytics_network(name)
    handle = ak.attach(model, "simota")
    assert_finite_gradients(model, SMALL)
    assert handle.stages["one2one"].name is None and handle.stages["one2one"].assignment.positives.max() == 1
    handle = ak.attach(model, "autoassign" if name == "yolo26" else "atss", one2one="hungarian")
    assert_finite_gradients(model, SMALL)
    assert handle.stages["one2one"].assignment.positives.tolist() == [1] * 4


@pytest.mark.parametrize("name", ["yolo11", "rtdetr"])
def test_deep_copy_stays_attached_and_pickle_is_plain(name):
    model = create_ultralytics_network(name)
    plain = run_step(model, SMALL)
    handle = ak.attach(model, "hungarian", repeat=2)
    attached = run_step(model, SMALL)
    assert_same_step(run_step(copy.deepcopy(model), SMALL), attached)
    saved = pickle.dumps(model)
    assert handle.objects == 4 and b"assignkit" not in saved
    assert_same_step(run_step(pickle.loads(saved), SMALL), plain)


def test_criterion_that_is_set_later_is_attached():
    model = create_ultralytics_network("yolo11")
    handle = ak.attach(model)
    model.criterion = v8DetectionLoss(model, tal_topk=2)
    compute_losses(model, *SMALL)
    assert handle.assignment.positives.max() == 2
    with pytest.raises(AttributeError):
        model.criterion.assigner.topk = 3


def test_loss_of_tal_equals_the_frameworks():
    model = create_ultralytics_network("yolo11")
    expected = sum(compute_losses(model, *SMALL).values())
    ak.attach(model, loss="method")
    torch.testing.assert_close(sum(compute_losses(model, *SMALL).values()), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")),
    ],
)
@pytest.mark.parametrize("name", ["yolo26", "yolo26-obb"])
def test_replayed_loss_matches_framework(name, device, monkeypatch, caplog):
    graphs = emulate_replay(monkeypatch) if device == "cpu" else None
    model, batches = create_ultralytics_network(name).to(device), []
    for seed, counts in enumerate([(3, 1), (2, 2), (4, 1), (1, 2), (0, 0), (9, 12)]):
        images, targets = create_batch(seed, counts, (96, 96))
        batches.append((images.to(device), targets))
    assert_unchanged_by_attach(model, batches, tolerance=1e-5 if device == "cpu" else 1e-3)
    assert "without a CUDA graph" not in caplog.text and (graphs is None or len(graphs) == 4)


def test_unsupported_input_raises():
    for model_class in (tasks.WorldModel, tasks.ClassificationModel):
        with pytest.raises(ak.InputError, match=f"{model_class.__name__} is not supported"):
            ak.attach(model_class.__new__(model_class))
    for name, options, reason in [
        ("yolo11-seg", {"method": "autoassign"}, "mask loss"),
        ("yolo11", {"method": "yolov5"}, "objectness"),
        ("yolo11", {"one2one": "tal"}, "does not have"),
        ("yolo11", {"method": "atss", "weighting": "ohem"}, "centerness or IoU branch"),
    ]:
        with pytest.raises(ak.InputError, match=reason):
            ak.attach(create_ultralytics_network(name), **options)
