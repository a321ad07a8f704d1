import pytest
import torch

from assignkit.errors import InputError
from assignkit.models import DetectConfig
from assignkit.models.one_to_one_head import OneToOneHead
from assignkit.training.defaults import resolve_config
from tests.run_helpers import create_untrained_run
from tests.training.graph_emulation import create_batch


def compute_scenes(run, progress=0.0):
    batch = create_batch(0)
    batch.objects.labels %= 2
    return run.model(batch.images, batch.image_size, batch.objects, progress)


@pytest.mark.parametrize("method", ["autoassign", "maxiou", "yolov5"])
def test_one_to_one_loss_trains_only_its_head_on_one_positive_per_object(method):
    run = create_untrained_run({"nms_free": True, "method": method})
    scenes = compute_scenes(run)
    assert run.loss.get_stage("one_to_one").assign(scenes["one_to_one"]).positives.tolist() == [1] * 5
    terms = run.loss.compute_stage_terms(scenes)
    sum(value for name, value in terms.items() if name.startswith("one_to_one.")).backward()
    for name, parameter in run.model.named_parameters():
        has_gradient = parameter.grad is not None and bool(parameter.grad.any())
        assert has_gradient == name.startswith("one_to_one."), name


@pytest.mark.parametrize(("progress", "weight"), [(0.0, 0.8), (0.5, 0.45), (torch.tensor(1.0), 0.1)])
def test_loss_weights_follow_the_schedule(progress, weight):
    run = create_untrained_run({"nms_free": True})
    scenes = compute_scenes(run, progress)
    terms = run.loss.compute_stage_terms(scenes)
    dense, one_to_one = (run.loss.get_stage(stage)(scene) for stage, scene in scenes.items())
    expected = {f"dense.{name}": weight * value for name, value in dense.items()}
    torch.testing.assert_close(terms, expected | {"one_to_one.cls": (1 - weight) * one_to_one["cls"]})


@pytest.mark.parametrize("priors_per_cell", [1, 3])
def test_untrained_head_keeps_one_of_tied_scores_across_cells_and_levels(priors_per_cell):
    levels = [torch.full((1, side, side, priors_per_cell), 0.01) for side in (9, 5, 3)]
    levels[0][:, 4:6, 4:6], levels[1][:, 2, 2] = 0.75, 0.75
    scores = torch.cat([level.flatten(1) for level in levels], 1)[..., None]
    torch.manual_seed(0)
    logits = OneToOneHead(8, priors_per_cell)([torch.zeros(1, 8, x, x) for x in (9, 5, 3)], scores)
    assert (logits > 0).sum() == 1


def test_detections_are_the_highest_scores():
    run, batch = create_untrained_run({"nms_free": True}), create_batch(0)
    run.model.eval()
    expected = compute_scenes(run)["one_to_one"].predictions.logits.flatten(1).sigmoid().topk(20).values
    detected = run.model.detect(batch.images, batch.image_size, DetectConfig(min_score=0), 20)
    torch.testing.assert_close(torch.stack([detections.scores for detections in detected]), expected)


@pytest.mark.parametrize("setting", ["nms_free", "oriented"])
@pytest.mark.parametrize(
    "settings", [{"model": "faster-rcnn", "method": "atss"}, {"model": "detr", "method": "hungarian"}]
)
def test_other_models_are_rejected_by_name(setting, settings):
    with pytest.raises(InputError, match=f"{settings['model']} does not support {setting}.*fcos"):
        resolve_config(settings | {setting: True})
