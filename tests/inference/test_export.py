import json
import re
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import ExifTags, Image

from assignkit.cli import main
from assignkit.data.images import read_image
from assignkit.engine.predict import predict
from assignkit.errors import InputError
from assignkit.inference.export import export
from assignkit.models.dense import DenseDetector
from assignkit.runs.run import load
from tests.inference.onnx_comparison import load_documented_detect, measure_differences
from tests.manual import first_example
from tests.models.detr.small_models import PatchNeck, perturb_weights
from tests.run_helpers import create_untrained_run


def iterate_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g)


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    Image.new("RGB", (128, 96)).save(path := tmp_path_factory.mktemp("blank") / "blank.png")
    return path


@pytest.fixture(scope="module")
def min_score(trained, blank):
    """A threshold just above every score on a blank image."""
    return 0.01 + max((record["score"] for record in predict(trained.run, blank, min_score=0.2)), default=0.2)


@pytest.fixture(scope="module")
def exported(trained, min_score, tmp_path_factory):
    return export(
        shutil.copytree(trained.run, tmp_path_factory.mktemp("export") / "run"), min_score=min_score
    )


@pytest.fixture(scope="module")
def photos(blocks, tmp_path_factory):
    """Wide, upright and very thin."""
    directory = tmp_path_factory.mktemp("photos")
    for index, box in enumerate([(0, 0, 128, 96), (0, 0, 60, 96), (0, 25, 128, 60)]):
        Image.open(blocks / "val" / f"{33 + index}.png").crop(box).save(directory / f"{index}.png")
    return sorted(directory.iterdir())


def test_onnxruntime_matches_predict(trained, exported, photos, min_score):
    differences = measure_differences(load(trained.run, "cpu"), exported.path, photos, min_score)
    assert len(differences) >= 3 and (differences < [0.02, 1e-4]).all()


@pytest.mark.slow
def test_mask_rcnn_exports_with_masks(photos, tmp_path):
    small = {"network.strides": [16], "network.depth": 0, "rcnn.test_proposals": 10, "rcnn.hidden": 16}
    run = create_untrained_run(
        small | {"model": "mask-rcnn", "rcnn.mask_depth": 0, "detect.min_score": 0.0}, 5
    )
    run.model.rpn.pyramid = PatchNeck(run.model.rpn.pyramid, [16])  # It is faster to trace.
    perturb_weights(run.model).eval()
    exported = export(run, tmp_path / "model.onnx", min_score=0)
    assert exported.outputs == ("boxes", "scores", "labels", "masks", "image_indices")
    operators = {node.op_type for node in iterate_nodes(onnx.load(exported.path).graph)}
    assert [name for name in operators if "Sequence" in name] == []  # OpenVINO cannot load them.
    differences = measure_differences(run, exported.path, photos, 0)
    assert len(differences) > 3 * run.metadata.max_detections and (differences < [0.02, 1e-4]).all()


def test_blank_image_has_no_detections(exported, blank):
    assert load_documented_detect(exported.path)(blank)[0].shape == (0, 4)


def test_file_has_standard_operators_and_classes_but_no_local_path(exported):
    model = onnx.load(exported.path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in iterate_nodes(model.graph)} == {""}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (metadata["classes"], metadata["category_ids"]) == (["red", "blue"], [7, 42])
    assert not re.search(rb"\.py\b", b"".join(node.SerializeToString() for node in model.graph.node))
    assert sys.prefix.encode() not in exported.path.read_bytes()


def test_only_earlier_export_is_replaced(trained, exported, monkeypatch, capsys):
    monkeypatch.setattr(
        DenseDetector, "detect", None
    )  # The path is accepted, and then tracing fails at once.
    with pytest.raises(InputError, match="cannot be exported"):
        export(trained.run, exported.path)
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(trained.run), "--out", str(trained.run / "config.yaml")])
    assert "will not be overwritten" in capsys.readouterr().err


def test_untraceable_model_is_rejected_with_one_message(trained, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(DenseDetector, "detect", lambda self, images, *_: [] if images.sum() > 0 else None)
    with pytest.raises(InputError, match=r"\(fcos, test_resnet\) cannot be exported.*Cause: .+$"):
        export(trained.run, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir()) and not capfd.readouterr().err


def test_missing_package_error_names_extra(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"onnxruntime is not installed.*pip install '\.\[export\]'"):
        export(trained.run, tmp_path / "model.onnx")


@pytest.mark.parametrize("mode", ["I;16", "F", "RGBA"])
def test_documented_recipe_converts_pixels_like_predict(exported, photos, tmp_path, mode):
    with Image.open(photos[0]) as photo:
        red = np.asarray(photo)[..., 0]
        image = {
            "I;16": Image.fromarray(400 + 12 * red.astype(np.uint16)),
            "F": Image.fromarray(280 + red.astype(np.float32) / 10),
            "RGBA": Image.merge("RGBA", [*photo.split(), photo.convert("L").point(lambda v: 255 * (v > 0))]),
        }[mode]
    image.save(tmp_path / "image.tif")
    names = {}
    exec(first_example("export.md").replace('"RUN/model.onnx"', repr(str(exported.path))), names)
    actual = names["to_rgb"](image, exported.metadata["preprocessing"])
    assert np.array_equal(actual, read_image(tmp_path / "image.tif"))


def test_batch_gives_concatenated_detections_of_its_images(exported, blocks, blank):
    paths = [blocks / "val" / "33.png", blank, blocks / "val" / "34.png"]
    images = np.stack(
        [np.asarray(Image.open(path).reduce(2), np.float32).transpose(2, 0, 1) for path in paths]
    )
    session = onnxruntime.InferenceSession(exported.path)
    *outputs, image_indices = session.run(None, {"images": images})
    assert set(image_indices) == {0, 2}
    for index, image in enumerate(images):
        for actual, expected in zip(outputs, session.run(None, {"images": image[None]})[:-1], strict=True):
            assert np.array_equal(actual[image_indices == index], expected)


@pytest.mark.parametrize("suffix", ["tif", "jpg"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_documented_example_matches_predict_on_rotated_file(
    trained, exported, photos, min_score, tmp_path, suffix, orientation
):
    exif, path = Image.Exif(), tmp_path / f"image.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(photos[0]).rotate({3: 180, 6: 90, 8: 270}[orientation], expand=True).save(path, exif=exif)
    differences = measure_differences(load(trained.run, "cpu"), exported.path, [path], min_score)
    assert len(differences) and (differences < [0.02, 1e-4]).all()


@pytest.mark.parametrize(
    ("settings", "reason"), [({"weighting": "kl"}, "detect.voting=false"), ({"model": "iou-net"}, "gradient")]
)
def test_unsupported_model_is_rejected_before_tracing(tmp_path, monkeypatch, settings, reason):
    monkeypatch.setattr(torch.export, "export", None)
    with pytest.raises(InputError, match=reason):
        export(create_untrained_run(settings), tmp_path / "model.onnx")
