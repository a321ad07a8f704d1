import re

import pytest
import torch
import torchvision
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList

import assignkit as ak
from assignkit.adapters.torchvision import DenseCriterion
from tests.adapters.frameworks import (
    assert_finite_gradients,
    assert_same_step,
    assert_unchanged_by_attach,
    create_batch,
    create_torchvision_model,
    load_real_batch,
    register_spy,
    run_example,
    run_step,
)

MODEL_NAMES = ["retinanet", "fcos", "faster-rcnn", "mask-rcnn"]
SMALL = create_batch(counts=(4, 0), size=(96, 160))


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_native_assigner_matches_framework(model_name):
    batches = [create_batch(1, size=(64, 352)), create_batch(2, (0, 0), (64, 64))]
    assert_unchanged_by_attach(create_torchvision_model(model_name), batches)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_native_assigner_matches_framework_on_real_images(model_name, shared):
    assert_unchanged_by_attach(create_torchvision_model(model_name), [load_real_batch(shared, 0)])


@pytest.mark.parametrize("model_name", ["retinanet", "fcos"])
def test_native_matches_equal_the_frameworks_on_large_images(model_name):
    model, (_, targets) = create_torchvision_model(model_name), create_batch(3, (40, 25), (416, 1344))
    levels = [torch.empty(2, 0, *shape) for shape in [(52, 168), (26, 84), (4, 11)]]
    args = ImageList(torch.empty(2, 0, 416, 1344), [(416, 1344)] * 2), levels
    anchors = model.anchor_generator(*args)
    widths = {"cls_logits": 7, "bbox_regression": 4, "bbox_ctrness": 1}
    outputs = {name: torch.zeros(2, len(anchors[0]), width) for name, width in widths.items()}
    sizes = [[level.shape[2:].numel() for level in levels]] if model_name == "fcos" else []
    model.head.compute_loss = lambda *args: torch.stack(args[-1])
    expected = model.compute_loss(targets, outputs, anchors, *sizes)
    del model.head.compute_loss
    handle = ak.attach(model)
    model.compute_loss(targets, outputs, model.anchor_generator(*args), *sizes)
    expected[1] += 40 * (expected[1] >= 0)
    assert torch.equal(handle.assignment.matched, expected) and (expected >= 0).sum() > 100


def test_a_step_without_objects_shows_its_own_scene():
    model, (images, targets) = create_torchvision_model("faster-rcnn"), create_batch(2, (0, 0), (64, 96))
    handle = ak.attach(model)
    run_step(model, SMALL)
    run_step(model, (images, targets))
    model.eval()(list(SMALL[0]))
    assert handle.scene.image_size.tolist() == [[64, 96]] * 2 and handle.objects == 4
    assert handle.scene.predictions.boxes.shape[:2] == handle.assignment.matched.shape
    assert not handle.scene.predictions.logits.requires_grad and (handle.assignment.matched == -1).all()
    assert handle.stages["roi"].scene.shape[1] > 32  # all proposals, and not only the sampled ones


@pytest.mark.parametrize("model_name", MODEL_NAMES[:3])
def test_native_loss_is_close_under_autocast(model_name):
    model = create_torchvision_model(model_name)
    expected = run_step(model, SMALL, torch.bfloat16)[0]
    ak.attach(model)
    torch.testing.assert_close(
        run_step(model, SMALL, torch.bfloat16)[0], expected, rtol=0.02, atol=0, check_dtype=False
    )


class ScaledMatcher(detection._utils.Matcher):
    def __call__(self, iou):
        return super().__call__(iou * 0.7)


@pytest.mark.parametrize("model_name", ["retinanet", "faster-rcnn"])
def test_changed_matcher_is_observed(model_name):
    model = create_torchvision_model(model_name)
    for module in model.modules():
        if hasattr(module, "proposal_matcher"):
            module.proposal_matcher = ScaledMatcher(0.5, 0.4, True)
    expected = run_step(model, SMALL)
    with pytest.warns(UserWarning, match="only observes") as messages:
        handle = ak.attach(model)
    assert_same_step(run_step(model, SMALL), expected, 0)
    assert len(messages) == 1 and all(stage.is_observer for stage in handle.stages.values())
    assert all(stage.objects == 4 and stage.assignment.positives.any() for stage in handle.stages.values())
    with pytest.raises(ak.InputError, match="differs"):
        ak.attach(model, min_positives=1)
    assert ak.attach(model, "atss").first_stage.is_observer is False


def test_added_argument_is_observed_or_raises():
    class Changed(detection.RetinaNet):
        def compute_loss(self, targets, head_outputs, anchors, scale=2):
            return {
                name: scale * x for name, x in super().compute_loss(targets, head_outputs, anchors).items()
            }

    model = create_torchvision_model("retinanet")
    model.__class__ = Changed
    expected = run_step(model, SMALL)
    with pytest.raises(
        ak.InputError,
        match=rf"torchvision {re.escape(torchvision.__version__)}.*assignkit \S+ expects.*scale",
    ):
        ak.attach(model, "atss")
    with pytest.warns(UserWarning, match="only observes"):
        handle = ak.attach(model)
    assert_same_step(run_step(model, SMALL), expected, 0)
    assert handle.objects == 4


def test_criterion_installed_by_hand_equals_attach():
    model, attached = create_torchvision_model("fcos"), create_torchvision_model("fcos")
    ak.attach(attached, "simota")
    model.compute_loss = DenseCriterion(model, "simota")
    model.anchor_generator.register_forward_pre_hook(model.compute_loss.record_layout)
    assert_same_step(run_step(model, SMALL), run_step(attached, SMALL), 0)


def test_native_assigner_follows_the_model_settings():
    assert_unchanged_by_attach(
        create_torchvision_model("retinanet", fg_iou_thresh=0.3, bg_iou_thresh=0.1), [SMALL]
    )
    assert_unchanged_by_attach(create_torchvision_model("fcos", center_sampling_radius=2.5), [SMALL])
    assert_unchanged_by_attach(create_torchvision_model("faster-rcnn", box_bg_iou_thresh=0.2), [SMALL])


def test_a_box_that_overlaps_nothing_turns_no_anchor_positive():
    model = create_torchvision_model("retinanet")
    handle = ak.attach(model)
    run_step(
        model,
        (SMALL[0][:1], [{"boxes": torch.tensor([[900.0, 900, 950, 950]]), "labels": torch.tensor([1])}]),
    )
    assert (handle.assignment.matched == -1).all() and (handle.objects, handle.unassigned) == (1, 1)


@pytest.mark.parametrize("model_name", MODEL_NAMES[:3])
@pytest.mark.slow(keep="fcos")
def test_every_method_trains_or_is_rejected(model_name):
    model, rejected = create_torchvision_model(model_name), []
    for name in ak.list_methods():
        try:
            handle = ak.attach(model, name, min_positives=1)
        except ak.InputError as error:
            is_soft = "it is soft" in str(error) and model_name == "faster-rcnn"
            assert is_soft or ("objectness" in str(error) and (name, model_name) == ("yolov5", "retinanet"))
            rejected.append(name)
            continue
        handle.progress = 0.5
        assert_finite_gradients(model, SMALL, torch.bfloat16 if len(name) % 2 else None)
        assert (handle.objects, handle.unassigned) == (4, 0), name
        # An output without a gradient would stay untrained, and stop DistributedDataParallel.
        assert all(p.grad is not None for p in model.parameters() if p.requires_grad), name
    assert set(rejected) <= {name for name in ak.list_methods() if ak.create_assigner(name).soft}


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_every_weighting_trains_or_is_rejected(model_name):
    model, supported = create_torchvision_model(model_name), []
    for weighting in ak.list_weightings():
        try:
            ak.attach(model, weighting=weighting)
        except ak.InputError as error:
            assert weighting in str(error)
            continue
        supported.append(weighting)
        assert_finite_gradients(model, SMALL)
        assert_finite_gradients(model, create_batch(2, (0,), (64, 64)))
    assert {"random", "ohem", "swn"} <= set(supported) and "kl" not in supported


def test_random_weighting_without_a_limit_gives_the_native_roi_loss():
    model = create_torchvision_model("faster-rcnn")
    model.roi_heads.fg_bg_sampler.batch_size_per_image = 4096  # so that every proposal is sampled
    expected = run_step(model, SMALL)
    ak.attach(model, weighting="random")
    assert_same_step(run_step(model, SMALL), expected)


def test_fcos_keeps_the_native_terms_with_another_method():
    model = create_torchvision_model("fcos")
    model.head.regression_head.bbox_reg.bias.data.fill_(2)
    handle = ak.attach(model, "atss")
    actual = run_step(model, SMALL)
    ak.detach(model)
    matched = list(handle.assignment.matched)  # the second image is empty, so rows are indices
    model.compute_loss = lambda *args: model.head.compute_loss(*args[:3], matched)
    assert_same_step(actual, run_step(model, SMALL))


@pytest.mark.parametrize("model_name", ["retinanet", "fcos"])
def test_the_scene_holds_the_boxes_that_the_framework_decodes(model_name):
    model, seen = create_torchvision_model(model_name), {}
    model.head.register_forward_hook(lambda _, args, out: seen.update(out))
    model.anchor_generator.register_forward_hook(lambda _, args, out: seen.update(anchors=out[0]))
    handle = ak.attach(model, "simota")
    run_step(model, SMALL)
    decode = getattr(model.box_coder, "decode_single", model.box_coder.decode)
    torch.testing.assert_close(
        handle.scene.predictions.boxes[0], decode(seen["bbox_regression"][0], seen["anchors"])
    )
    assert torch.equal(ak.create_assigner("simota")(handle.scene).matched, handle.assignment.matched)


def test_each_stage_of_an_rcnn_calls_its_own_method():
    model = create_torchvision_model("mask-rcnn")
    with register_spy("maxiou") as scenes:
        handle = ak.attach(model, "spy", roi="spy:high=0.6,low=0.6")
        scenes.clear()
        assert "loss_mask" in assert_finite_gradients(model, SMALL)
    assert [type(scene.priors) for scene in scenes] == [ak.Grid, ak.Proposals]
    assert [stage.loss.method.high for stage in handle.stages.values()] == [0.7, 0.6]


def test_unsupported_input_raises():
    rcnn = create_torchvision_model("faster-rcnn")
    for model, options, reason in [
        (detection.KeypointRCNN.__new__(detection.KeypointRCNN), {}, "KeypointRCNN is not supported"),
        (detection.ssd.SSD.__new__(detection.ssd.SSD), {}, "SSD is not supported"),
        (rcnn, {"roi": "atss"}, "requires a Grid"),
        (rcnn, {"roi": "maxiou-loss"}, "reads predictions"),
        (
            create_torchvision_model("retinanet"),
            {"method": "atss", "loss": "method"},
            "centerness or IoU branch",
        ),
        (create_torchvision_model("fcos"), {"roi": "maxiou"}, "Unknown fcos option 'roi'"),
    ]:
        with pytest.raises(ak.InputError, match=reason):
            ak.attach(model, **options)


def test_documented_example_runs():
    assert run_example("torchvision")["handle"].assignment.positives.item() > 0
