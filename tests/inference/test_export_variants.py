"""The ONNX graphs of oriented and NMS-free models."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from assignkit.inference.export import export
from assignkit.inference.onnx_translations import translate_resolve_suppressions
from assignkit.models import DetectConfig
from assignkit.models.oriented_nms import resolve_suppressions
from assignkit.ops import iou
from tests.models.detr.small_models import PatchNeck, perturb_weights
from tests.run_helpers import create_untrained_run


@pytest.mark.parametrize("nms_free", [False, True])
@pytest.mark.slow
def test_oriented_graph_equals_pytorch_on_a_batch(tmp_path, nms_free):
    settings = {"nms_free": nms_free, "oriented": True, "network.strides": [16, 32], "network.depth": 0}
    run = create_untrained_run(settings)
    run.model.pyramid = PatchNeck(run.model.pyramid, [16, 32])  # It is faster to trace.
    perturb_weights(run.model).eval()
    path = export(run, tmp_path / "model.onnx", min_score=0, max_detections=15).path
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert nms_free == {"NonMaxSuppression", "Loop"}.isdisjoint(node.op_type for node in model.graph.node)

    session = onnxruntime.InferenceSession(path)
    for shape in [(5, 3, 64, 96), (1, 3, 32, 32)]:
        images, sizes = 255 * torch.rand(shape), torch.tensor([shape[2:]] * shape[0])
        *outputs, image_indices = map(torch.from_numpy, session.run(None, {"images": images.numpy()}))
        detected = run.model.detect(
            images, sizes, DetectConfig(min_score=0, nms_iou=run.config.detect.nms_iou), 15
        )
        assert np.bincount(image_indices).tolist() == list(map(len, detected))
        for index, expected in enumerate(detected):
            boxes, scores, labels = (output[image_indices == index] for output in outputs)
            assert (boxes[:, 2] >= boxes[:, 3]).all() and iou(boxes, expected.boxes).min() > 0.999
            torch.testing.assert_close((scores, labels), (expected.scores, expected.labels))


def test_loop_of_oriented_nms_equals_pytorch():
    session = onnxruntime.InferenceSession(
        translate_resolve_suppressions.to_model_proto(ir_version=10).SerializeToString()
    )
    generator = torch.Generator().manual_seed(0)
    for box_count, density in [(0, 0), (5, 0), (40, 0.05), (40, 0.3), (9, 1)]:
        rows, columns = (torch.rand(box_count, box_count, generator=generator) < density).triu(1).nonzero().T
        inputs = {"rows": rows, "columns": columns, "ones": torch.ones(box_count, dtype=torch.int64)}
        (actual,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        assert actual.tolist() == resolve_suppressions(**inputs).tolist()
