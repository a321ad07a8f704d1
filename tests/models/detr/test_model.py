"""The three transformer models: their stages, queries, gradients and invalid settings."""

import subprocess
import sys

import pytest
import torch
from torchvision.ops import box_iou

import assignkit as ak
from assignkit.data.shapes import draw_dataset
from assignkit.models import DetectConfig
from assignkit.models.detr.queries import DenseOutputs
from tests.models.detr.small_models import MODELS, SMALL, PatchNeck, create_batch, create_run, perturb_weights
from tests.slow import MAIN_METHODS

ABLATIONS = [
    {"query_source": "learned"},
    {"query_source": "zero", "encoder_layers": 0},
    {"reference_source": "border"},
    {"query_source": "learned", "reference_source": "learned"},
    {"query_source": "learned", "reference_source": "center"},
    {"share_head": False, "decoder_layers": 2},
    {"class_agnostic": True},
    {"class_agnostic": True, "dense_method": "atss"},
    {"dense_method": "hungarian:repeat=10"},
]
VARIANTS = [
    *((model, {"preset": preset}) for model in MODELS for preset in ("default", "paper")),
    *(("efficient-detr", settings) for settings in ABLATIONS),
]


def compute_gradients(run, inputs):
    learned = run.create_module_dict()
    learned.zero_grad()
    terms = run.loss.compute_stage_terms(run.model(*inputs, 0.5))
    sum(terms.values()).backward()
    gradients = {name: p.grad for name, p in learned.named_parameters() if p.requires_grad}
    assert [name for name, value in gradients.items() if value is None or not value.isfinite().all()] == []
    return list(terms), gradients


@pytest.mark.parametrize(("model", "settings"), VARIANTS, ids=str)
def test_every_parameter_gets_a_gradient(model, settings):
    run = create_run(model, **settings)
    perturb_weights(run.model)
    terms, gradients = compute_gradients(run, create_batch())
    zero_names = [name for name, value in gradients.items() if not value.any()]
    if run.config.detr.query_source == "zero":  # The first self-attention gets constant values.
        zero_names = [name for name in zero_names if "decoder.0.self_attn." not in name]
    assert [
        name for name in zero_names if not name.endswith("k_proj.bias")
    ] == []  # The softmax cancels this bias.
    assert compute_gradients(run, create_batch(counts=(0, 0, 0)))[0] == terms


@pytest.mark.parametrize("method", ak.list_methods())
@pytest.mark.slow(keep=MAIN_METHODS)
def test_any_method_trains_the_dense_stage(method):
    run = create_run("efficient-detr", dense_method=method, share_head=False)
    terms, gradients = compute_gradients(run, create_batch())
    assert type(run.loss.get_stage("dense").method) is type(ak.create_assigner(method))
    assert {name.rpartition(".")[0] for name in terms} == {"dense", "decoder.0"}
    assert gradients["model.heads.classes.1.weight"].any()
    assert gradients["model.heads.boxes.1.4.weight"].any()


def test_top_tokens_initialize_the_queries():
    run = create_run("efficient-detr", queries=10, extra_queries=20)
    model, inputs, decoder_inputs = perturb_weights(run.model).eval(), create_batch(), []
    assert [model(*inputs, t)["decoder.0"].shape[1] for t in (0.0, 0.25, 1.0, None)] == [30, 25, 10, 10]
    model.transformer.decoder[0].register_forward_pre_hook(
        lambda _, arguments: decoder_inputs.append(arguments[0])
    )
    dense, sparse = model(*inputs).values()
    tokens, _ = model.predict(*inputs[:2])
    best = dense.predicted.logits.amax(2).masked_fill(~dense.valid, -torch.inf).topk(10).indices
    image = torch.arange(3)[:, None]
    torch.testing.assert_close(sparse.priors.boxes, dense.predicted.boxes[image, best])
    torch.testing.assert_close(decoder_inputs[0], tokens.features[image, best])
    assert decoder_inputs[0].requires_grad
    # The references are detached, so a decoder's loss does not reach the dense stage's own layers.
    sum(run.loss.get_stage("decoder.0")(sparse).values()).backward()
    assert model.to_dense[0].weight.grad is None


def test_ties_go_to_the_lowest_valid_token():
    index = torch.arange(50)[None]
    selected = DenseOutputs(index, index, torch.zeros(1, 50), index % 2 == 1).select_top(4)
    assert selected.features.tolist() == [[1, 3, 5, 7]]


def test_anchors_lie_on_the_valid_cells():
    images, sizes, objects = create_batch()
    dense = create_run("efficient-detr").model(images, sizes, objects)["dense"]
    extent, boxes = sizes.flip(1)[:, None], dense.predicted.boxes
    assert dense.valid.equal((dense.grid.points < 0.99 * extent).all(2))
    centers, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    torch.testing.assert_close(centers[dense.valid], dense.grid.points.expand_as(centers)[dense.valid])
    torch.testing.assert_close(sides, 0.05 * 2 ** dense.grid.level[:, None] * extent)


@pytest.mark.parametrize("model", MODELS)
def test_detections_do_not_depend_on_padding_or_other_images(model):
    run = create_run(model)
    detector = perturb_weights(run.model).eval()
    detector.neck = PatchNeck(detector.neck, run.config.network.strides)
    images, sizes, _ = create_batch(sizes=((128, 160), (40, 90), (90, 30)))
    batched = detector.detect(images, sizes, DetectConfig(min_score=0), 40)
    for index, (height, width) in [(1, (64, 96)), (2, (96, 32))]:
        own = images[index, None, :, :height, :width].clone()
        own[..., sizes[index, 0] :, :] = own[..., sizes[index, 1] :] = 0
        (single,) = detector.detect(own, sizes[index, None], DetectConfig(min_score=0), 40)
        assert len(single) == len(batched[index]) > 20
        torch.testing.assert_close(single.scores, batched[index].scores)
        assert torch.cdist(single.boxes, batched[index].boxes, p=1).amin(1).max() < 0.01
        assert (single.boxes[:, 2:] <= sizes[index].flip(0)).all()


@pytest.mark.parametrize("model", MODELS)
def test_objects_in_excess_of_the_queries_are_reported(model):
    run = create_run(model, queries=4)
    scenes = run.model(*create_batch(counts=(9, 4, 5)), 1.0)
    run.loss.compute_stage_terms(scenes)
    assert {name: int(n) for name, n in run.loss.report.items()} == {
        "overfull_images": 2,
        "unmatched_objects": 6,
    }
    assert run.loss.get_stage("decoder.0").assign(scenes["decoder.0"]).unassigned.sum() == 6


@pytest.mark.parametrize("model", MODELS)
def test_query_count_covers_the_densest_image(model):
    run = create_run(model, max_objects=317)
    assert run.model(*create_batch(counts=(317,), sizes=((160, 160),)))["decoder.0"].shape == (1, 317)


@pytest.mark.parametrize("query_source", ["dense", "learned"])
@pytest.mark.parametrize("progress", [0.0, 0.3, 1.0])
def test_tensor_progress_and_padded_objects_do_not_change_loss_or_gradients(progress, query_source):
    run = create_run("efficient-detr", queries=4, extra_queries=20, query_source=query_source)
    (images, sizes, objects), parameters = create_batch(), list(perturb_weights(run.model).parameters())
    results = []
    for inputs in [(objects, progress), (objects.pad(objects.get_capacity()), torch.tensor(progress))]:
        terms = run.loss.compute_stage_terms(run.model(images, sizes, *inputs))
        results.append((terms, run.loss.report, torch.autograd.grad(sum(terms.values()), parameters)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_boxes_stay_in_float32_under_autocast(model):
    run = create_run(model)
    with torch.autocast("cpu", torch.bfloat16):
        scenes = run.model(*create_batch(), 0.5)
    assert {scene.predicted.boxes.dtype for scene in scenes.values()} == {torch.float32}
    assert sum(run.loss.compute_stage_terms(scenes).values()).isfinite()


def test_nms_runs_only_with_nms_iou():
    model, (images, sizes, _) = (
        create_run("deformable-detr", reference_source="center").model.eval(),
        create_batch(),
    )
    plain, suppressed = (
        model.detect(images, sizes, DetectConfig(min_score=0, nms_iou=x), 300) for x in (None, 0.5)
    )
    assert (len(plain[0]), len(suppressed[0])) == (300, 3)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("efficient-detr", {"method": "atss"}, "hungarian.*detr.dense_method"),
        ("detr", {"method": "hungarian:repeat=2"}, "without repeat"),
        ("detr", {"query_source": "dense"}, "Expected one of: learned, zero"),
        ("deformable-detr", {"reference_source": "none"}, "Expected one of: learned, grid"),
        ("deformable-detr", {"class_agnostic": True}, "efficient-detr"),
        ("detr", {"query_source": "zero", "reference_source": "center"}, "identical"),
        ("efficient-detr", {"dense_method": "atts"}, "dense_method.*atss"),
        ("efficient-detr", {"weights": "anything"}, "--model detr"),
        ("detr", {"heads": 3}, "multiple"),
    ],
)
def test_invalid_settings_raise(model, settings, message):
    with pytest.raises(ak.InputError, match=message):
        create_run(model, **settings)


def test_missing_transformers_raises_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ak.InputError, match=r"pip install '\.\[detr\]'"):
        create_run("detr")


@pytest.mark.slow
def test_other_models_work_without_transformers():
    code = """
import sys
sys.modules["transformers"] = None
from tests.models.detr.small_models import create_run
create_run("fcos", encoder_layers=3, feedforward=128)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow(keep="deformable-detr")
def test_model_overfits_one_batch(model):
    run = create_run(model, encoder_layers=0, decoder_layers=1, queries=16, **{"network.strides": [16]})
    run.model.neck, (images, sizes, objects) = (
        PatchNeck(run.model.neck, [16]),
        create_batch((2, 1), ((64, 64), (48, 64))),
    )
    optimizer = torch.optim.Adam(run.model.parameters(), 4e-3, (0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 80)
    for _ in range(80):
        optimizer.zero_grad()
        sum(run.loss.compute_stage_terms(run.model(images, sizes, objects, 1.0)).values()).backward()
        optimizer.step()
        schedule.step()
    for index, detections in enumerate(run.model.detect(images, sizes, DetectConfig(), 100)):
        own = objects.image == index
        best = detections[: int(own.sum())]
        overlap = box_iou(objects.boxes[own], best.boxes) * (objects.labels[own, None] == best.labels)
        assert overlap.amax(1).min() > 0.8


def test_run_reports_overfull_images_and_reloads(tmp_path, capsys):
    data = draw_dataset(tmp_path / "data", train=4, val=2, size=64)
    settings = SMALL | {"detr.queries": 1, "detr.extra_queries": 0, "detr.dense_method": "autoassign"}
    trained = ak.train(data, tmp_path / "run", model="efficient-detr", epochs=1, **settings)
    assert "detr.queries" in capsys.readouterr().err
    assert ak.load(trained.run).loss.get_stage("dense").center_prior.mean.any()
    assert ak.evaluate(trained.run, data, quiet=True).ap == pytest.approx(trained.ap)
