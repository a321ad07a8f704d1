import pytest
import torch
from ultralytics.utils.loss import v8OBBLoss
from ultralytics.utils.tal import RotatedTaskAlignedAssigner

import assignkit as ak
from tests.adapters.frameworks import (
    assert_finite_gradients,
    assert_same_step,
    assert_unchanged_by_attach,
    compute_losses,
    create_batch,
    create_ultralytics_network,
    run_step,
)

SMALL = create_batch(counts=(4, 0), size=(64, 96))


@pytest.mark.parametrize("name", ["yolo11-obb", "yolo26-obb"])
def test_fused_loss_follows_gains_and_drops_boxes_thinner_than_two_pixels(name):
    model, (images, targets) = create_ultralytics_network(name), create_batch(3, (5, 2), (64, 96))
    model.args.angle, model.args.box, model.class_weights = 4.0, 3.0, torch.arange(1.0, 8)
    targets[0]["boxes"][:2] = torch.tensor([[10.0, 20, 11.5, 50], [40, 30, 42.5, 33]])
    assert_unchanged_by_attach(model, [(images, targets)])
    handle = model.criterion.handle
    assert handle.scene.objects.is_oriented and handle.assignment.positives[:2].sign().tolist() == [0, 1]
    assert "loss" in vars(getattr(model.criterion.native, "one2many", model.criterion.native))
    handle = ak.attach(model, min_positives=1)
    assert_finite_gradients(model, (images, targets))
    assert handle.unassigned == 0


def test_fused_loss_equals_the_frameworks_loss_on_a_methods_assignment():
    class Subclass(v8OBBLoss):  # keeps the framework's loss code
        pass

    model = create_ultralytics_network("yolo11-obb")
    ak.attach(model, "atss", min_positives=1)
    fused = run_step(model, SMALL)
    model.criterion = Subclass(model)
    assert_same_step(run_step(model, SMALL), fused)


def test_loss_of_tal_equals_the_frameworks():
    model = create_ultralytics_network("yolo11-obb")
    expected = sum(compute_losses(model, *SMALL).values())
    ak.attach(model, loss="method")
    torch.testing.assert_close(sum(compute_losses(model, *SMALL).values()), expected, rtol=1e-4, atol=0)


def test_each_method_trains_the_angle_or_is_rejected_by_name():
    model, trained = create_ultralytics_network("yolo11-obb"), set()
    for name in ak.list_methods():
        try:
            handle = ak.attach(model, name, min_positives=1)
        except ak.InputError as error:
            assert f"{name} cannot be attached" in str(error) or f"={name}(" in str(error)
            continue
        handle.progress = 0.5
        assert_finite_gradients(model, SMALL)
        assert model.model[-1].cv4[0][-1].bias.grad.any() and handle.unassigned == 0, name
        trained.add(name)
    assert trained >= {"tal", "atss", "simota", "dsla", "fcos", "autoassign", "hungarian"}


def test_assigner_that_ignores_the_angle_is_observed(monkeypatch):
    class Upright(RotatedTaskAlignedAssigner):
        def select_candidates_in_gts(self, points, boxes, mask):
            return super().select_candidates_in_gts(points, boxes * torch.tensor([1, 1, 1, 1, 0]), mask)

    monkeypatch.setattr(v8OBBLoss, "assigner_class", Upright)
    model = create_ultralytics_network("yolo11-obb")
    expected = run_step(model, SMALL)
    with pytest.warns(UserWarning, match="only observes"):
        handle = ak.attach(model)
    assert_same_step(run_step(model, SMALL), expected, 0)
    assert handle.objects == 4 and handle.scene.objects.is_oriented
