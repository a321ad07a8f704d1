"""Losses and models against those of transformers, and initialization from its checkpoints."""

import re
import shutil

import pytest
import torch
import transformers
from torchvision.ops import box_convert

import assignkit as ak
from assignkit.data.shapes import draw_dataset
from tests.models.detr.small_models import SMALL, create_batch, create_run, perturb_weights
from tests.models.detr.transformers_baseline import (
    LossComparison,
    create_pretrained_run,
    predict_with_transformers,
)

LAYERS = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
NAMES = {0: "N/A", 1: "A", 2: "b", 3: "c"}


def create_backbone_config(*indices):
    return transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=list(indices))


def create_baseline_inputs(model, images, sizes):
    mask = torch.zeros_like(images[:, 0]).long()
    for image_mask, (height, width) in zip(mask, sizes, strict=True):
        image_mask[:height, :width] = 1
    return (images - model.neck.backbone.mean) / model.neck.backbone.std * mask[:, None], mask


def get_normalized_boxes(scene):
    return box_convert(
        scene.predicted.boxes / scene.image_size.flip(1).repeat(1, 2)[:, None], "xyxy", "cxcywh"
    )


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("counts", [(3, 0, 5), (0, 0, 0), (25, 1, 2)], ids=str)
def test_losses_and_gradients_equal_transformers(softmax, counts):
    torch.manual_seed(0)
    _, sizes, objects = create_batch(counts)
    logits, boxes = torch.randn(3, 3, 20, 3 + softmax) * 2 - 1, torch.rand(3, 3, 20, 4) * 30 + 1
    comparison = LossComparison(objects, sizes, logits, box_convert(boxes, "xywh", "xyxy"), softmax=softmax)
    baseline = comparison.compute_baseline_outputs()[1]
    for key, term in comparison.compute_terms().items():
        _, layer, kind = key.split(".")
        name, weight = {"cls": ("ce", 1), "l1": ("bbox", 5), "giou": ("giou", 2)}[kind]
        expected = weight * baseline[f"loss_{name}" + ("" if layer == "2" else f"_{layer}")]
        torch.testing.assert_close(term, expected, rtol=1e-5, atol=0)
    actual, baseline = (
        comparison.compute_gradients(total)[1]
        for total in (comparison.compute_total, comparison.compute_baseline_total)
    )
    torch.testing.assert_close(actual[:3], baseline[:3], rtol=1e-4, atol=1e-6)
    to_pixels = box_convert(torch.eye(4), "cxcywh", "xyxy") * sizes.flip(1).repeat(1, 2)[:, None]
    torch.testing.assert_close([x @ to_pixels.mT for x in actual[3:]], baseline[3:], rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.DetrConfig(
        backbone_config=create_backbone_config(4), id2label=NAMES, num_queries=10, **LAYERS
    )
    model, directory = (
        perturb_weights(transformers.DetrForObjectDetection(config)).eval(),
        tmp_path_factory.mktemp("detr"),
    )
    model.save_pretrained(directory)
    return model, directory


def load_model(directory, **settings):
    settings = {
        "preset": "pretrained",
        "weights": str(directory),
        "decoder_layers": 2,
        "queries": 10,
    } | settings
    return create_run("detr", download=True, **settings).model.eval()


def test_checkpoint_outputs_equal_transformers_on_a_padded_batch(checkpoint):
    baseline, directory = checkpoint
    actual, (images, sizes, objects) = load_model(directory, classes=("c", "new", "a")), create_batch()
    scene, expected = (
        actual(images, sizes, objects)["decoder.1"],
        baseline(*create_baseline_inputs(actual, images, sizes)),
    )
    logits = expected.logits
    rows = [logits[..., 3], logits[..., :4].mean(2), logits[..., 1], logits[..., 4]]
    torch.testing.assert_close(scene.predicted.logits, torch.stack(rows, 2))
    torch.testing.assert_close(get_normalized_boxes(scene), expected.pred_boxes)


def test_added_queries_differ_from_trained_queries(checkpoint):
    baseline, directory = checkpoint
    queries = load_model(directory, queries=25).queries.position.weight
    assert queries[:10].equal(baseline.model.query_position_embeddings.weight)
    assert len(queries.unique(dim=0)) == 25


@pytest.mark.parametrize("settings", [{"heads": 4}, {"decoder_layers": 3}, {"feedforward": 64}], ids=str)
def test_incompatible_checkpoint_raises(checkpoint, settings):
    with pytest.raises(ak.InputError, match="incompatible"):
        load_model(checkpoint[1], **settings)


def test_directory_without_checkpoint_raises(tmp_path):
    with pytest.raises(ak.InputError, match=r"config\.json"):
        load_model(tmp_path)


def test_fine_tuned_run_loads_and_resumes_without_its_checkpoint(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint[1], tmp_path / "source")
    data = draw_dataset(tmp_path / "data", train=4, val=2, size=64)
    settings = SMALL | {
        "model": "detr",
        "preset": "pretrained",
        "detr": {"weights": str(source), "decoder_layers": 2},
    }
    ak.train(data, tmp_path / "run", epochs=1, quiet=True, **settings)
    shutil.rmtree(source)
    queries = ak.load(tmp_path / "run").model.queries.position.weight[:10]
    torch.testing.assert_close(
        queries, checkpoint[0].model.query_position_embeddings.weight, rtol=0, atol=1e-3
    )
    assert ak.train(data, tmp_path / "run", resume=True, epochs=2, quiet=True).steps == 2


def test_deformable_detr_equals_transformers_on_a_padded_batch():
    actual = perturb_weights(
        create_run("deformable-detr", preset="paper", decoder_layers=2, queries=10).model
    ).eval()
    config = transformers.DeformableDetrConfig(
        backbone_config=create_backbone_config(2, 3, 4), num_queries=10, **LAYERS
    )
    baseline, weights = transformers.DeformableDetrModel(config).eval(), actual.state_dict()
    for pattern, replacement in [
        (r"neck\.backbone\.body", "backbone.model"),
        (r"neck\.blocks", "input_proj"),
        (r"transformer\.(..coder)", r"\1.layers"),
        (r"transformer\.levels\.weight", "level_embed"),
        (r"queries\.point", "reference_points"),
    ]:
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    queries = torch.cat([actual.queries.position.weight, actual.queries.content.weight], 1)
    assert not baseline.load_state_dict(
        weights | {"query_position_embeddings.weight": queries}, strict=False
    )[0]
    images, sizes, objects = create_batch(sizes=((128, 192), (64, 192), (128, 128)))
    states = baseline(*create_baseline_inputs(actual, images, sizes)).intermediate_hidden_states.unbind(1)
    for scene, state in zip(actual(images, sizes, objects).values(), states, strict=True):
        torch.testing.assert_close(
            scene.predicted.logits, actual.heads.classes[0](state), rtol=1e-4, atol=1e-4
        )


@pytest.mark.slow
def test_published_checkpoint_detections_match_transformers(shared):
    dataset = ak.read_dataset(shared / "data" / "tiny_coco")
    file = dataset.split("val").get_path(0)
    try:
        run = create_pretrained_run(dataset)
    except ak.InputError as error:
        if "Could not read" not in str(error):
            raise
        pytest.skip("the hub is unreachable")
    actual = ak.predict(run, file, min_score=0.9)
    confident = [record for record in predict_with_transformers({1: file}) if record["score"] > 0.98]
    assert confident
    for record in confident:
        boxes = torch.tensor([x["bbox"] for x in actual if x["category_id"] == record["category_id"]])
        assert (boxes - torch.tensor(record["bbox"])).abs().amax(1).min() < 5
