"""Small models of each framework, batches for them, and one training step."""

import warnings
from collections import OrderedDict
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, box_convert

import assignkit as ak
from assignkit.methods.registry import METHODS
from tests.manual import first_example

CLASS_COUNT = 7
DETR_NAMES = ["Detr", "DeformableDetr", "RTDetr", "DFine", "Deimv2", "LwDetr", "RfDetr"]


def create_batch(seed=0, counts=(5, 0, 9), size=(160, 224)):
    """Return (B, 3, H, W) noise, and each image's boxes and labels. Odd seeds give integer coordinates."""
    generator, extent, targets = torch.Generator().manual_seed(seed), torch.tensor(size[::-1]), []
    for count in counts:
        sides = 4 + torch.rand(count, 2, generator=generator) ** 2 * 0.8 * extent
        low = torch.rand(count, 2, generator=generator) * (extent - sides)
        boxes = torch.cat([low, low + sides], 1)
        labels = torch.randint(1, CLASS_COUNT, (count,), generator=generator)
        targets.append({"boxes": boxes.round() if seed % 2 else boxes, "labels": labels})
    return torch.rand(len(counts), 3, *size, generator=generator), targets


def load_real_batch(shared, start, count=3, size=(192, 256)):
    """Return a batch of Aquarium's training images."""
    directory, images, targets = shared / "data/aquarium/train", [], []
    for path in sorted((directory / "images").iterdir())[start::41][:count]:
        pixels = np.array(Image.open(path).convert("RGB").resize(size[::-1]))
        images.append(torch.from_numpy(pixels).permute(2, 0, 1) / 255)
        rows = torch.tensor(
            [float(x) for x in (directory / "labels" / f"{path.stem}.txt").read_text().split()]
        )
        rows = rows.view(-1, 5)
        boxes = box_convert(rows[:, 1:], "cxcywh", "xyxy") * torch.tensor(size[::-1] * 2)
        targets.append({"boxes": boxes, "labels": rows[:, 0].long().clamp(min=1)})
    return torch.stack(images), targets


def normalize_boxes(images, boxes):
    return box_convert(boxes, "xyxy", "cxcywh") / torch.tensor(images.shape[:1:-1] * 2)


def create_masks(images, boxes):
    """Return (G, H, W) masks that fill the boxes."""
    y, x = (torch.arange(side) + 0.5 for side in images.shape[2:])
    x1, y1, x2, y2 = boxes.T[..., None, None]
    return ((x > x1) & (x < x2) & (y[:, None] > y1) & (y[:, None] < y2)).to(torch.uint8)


class TinyPyramid(nn.Module):
    """Features at strides 8, 16 and 56. The last divides no image, which makes torchvision's stride uneven."""

    out_channels = 32

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 8, 8)

    def forward(self, images):
        finest = self.stem(images)
        return OrderedDict((str(i), finest[..., ::step, ::step]) for i, step in enumerate((1, 2, 7)))


def create_torchvision_model(model_name, **settings):
    torch.manual_seed(0)
    settings |= {"_skip_resize": True}
    anchors = AnchorGenerator(((16, 23), (45, 64), (181, 363)), ((0.5, 1.0, 2.0),) * 3)
    if model_name == "retinanet":
        return detection.RetinaNet(TinyPyramid(), CLASS_COUNT, anchor_generator=anchors, **settings)
    if model_name == "fcos":
        cells = AnchorGenerator(((8,), (16,), (64,)), ((1.0,),) * 3)
        return detection.FCOS(TinyPyramid(), CLASS_COUNT, anchor_generator=cells, **settings)
    settings |= {
        "rpn_anchor_generator": anchors,
        "rpn_pre_nms_top_n_train": 60,
        "box_batch_size_per_image": 32,
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 2, 1),
        "box_head": detection.faster_rcnn.TwoMLPHead(128, 16),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, CLASS_COUNT),
    }
    if model_name == "faster-rcnn":
        return detection.FasterRCNN(TinyPyramid(), **settings)
    return detection.MaskRCNN(
        TinyPyramid(),
        mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 1),
        mask_head=nn.Identity(),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(32, 8, CLASS_COUNT),
        **settings,
    )


ULTRALYTICS_HEADS = {
    "yolo11": ("Detect", ["nc"]),
    "yolo11-seg": ("Segment", ["nc", 8, 16]),
    "yolo11-pose": ("Pose", ["nc", "kpt_shape"]),
    "yolo26": ("Detect", ["nc"]),
    "yolo26-seg": ("Segment26", ["nc", 8, 16]),
    "yolo26-pose": ("Pose26", ["nc", "kpt_shape"]),
    "yolo11-obb": ("OBB", ["nc", 1]),
    "yolo26-obb": ("OBB26", ["nc", 1]),
    "rtdetr": ("RTDETRDecoder", ["nc", 32, 30, 2, 2, 2, 32]),
}


def create_ultralytics_config(name):
    """Return a model config with the real head of `name` on three convolutions."""
    backbone = [[-1, 1, "Conv", arguments] for arguments in ([16, 9, 8], [16, 3, 2], [16, 3, 2])]
    config = {"nc": CLASS_COUNT, "backbone": backbone, "head": [[[0, 1, 2], 1, *ULTRALYTICS_HEADS[name]]]}
    config |= {"kpt_shape": [2, 3]} if "pose" in name else {}
    return config | ({"end2end": True, "reg_max": 1} if "26" in name else {})


def create_ultralytics_network(name):
    """`name` is a key of `ULTRALYTICS_HEADS`, or that of a released config such as "yolov8n"."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn import tasks

    torch.manual_seed(0)
    classes = {"seg": tasks.SegmentationModel, "pose": tasks.PoseModel, "rtdetr": tasks.RTDETRDetectionModel}
    classes["obb"] = tasks.OBBModel
    model_class = classes.get(name.rpartition("-")[2], tasks.DetectionModel)
    config = create_ultralytics_config(name) if name in ULTRALYTICS_HEADS else f"{name}.yaml"
    options = {"data_kpt_shape": (2, 3)} if "pose" in name else {}
    model = model_class(config, nc=CLASS_COUNT, verbose=False, **options)
    model.args = get_cfg(overrides={"overlap_mask": False})
    return model.train()


def create_detr(name, *, randomize=True, **settings):
    """Return a small DETR of transformers. `randomize` makes its queries distinct, so that no matching is tied."""
    import transformers

    torch.manual_seed(0)
    config = {"d_model": 32, "decoder_layers": 3, "decoder_ffn_dim": 32, "num_queries": 30}
    config |= {"num_labels": CLASS_COUNT, "auxiliary_loss": True}
    if name in ("LwDetr", "RfDetr"):
        backbone_class = transformers.LwDetrViTConfig if name == "LwDetr" else transformers.RfDetrDinov2Config
        layers = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "out_indices": [1]}
        backbone = backbone_class(**layers, image_size=64, patch_size=8, num_windows=1)
        config |= {
            "group_detr": 3,
            "num_queries": 20,
            "c2f_num_blocks": 1,
            "decoder_cross_attention_heads": 2,
        }
        config |= {"projector_scale_factors": [1.0]} if name == "LwDetr" else {}
    else:
        layers = {"hidden_sizes": [32] * 4, "depths": [1] * 4, "embedding_size": 8, "layer_type": "basic"}
        backbone = transformers.ResNetConfig(
            **layers, out_indices=[4] if name in ("Detr", "ConditionalDetr", "DabDetr") else [2, 3, 4]
        )
        config |= {"encoder_layers": 1, "encoder_ffn_dim": 32}
    if name in ("RTDetr", "RTDetrV2", "DFine", "Deimv2"):
        config |= {"encoder_hidden_dim": 32, "encoder_in_channels": [32] * 3, "decoder_in_channels": [32] * 3}
        config |= {"num_denoising": 10}
    config = getattr(transformers, f"{name}Config")(backbone_config=backbone, **config | settings)
    model = getattr(transformers, f"{name}ForObjectDetection")(config).train()
    with torch.no_grad():
        for parameter in model.parameters() if randomize else ():
            parameter.add_(torch.randn_like(parameter), alpha=0.1 * (parameter.dim() == 2))
    return model


def compute_losses(model, images, targets):
    """Return the model's loss terms by name."""
    inner = getattr(model, "module", model)
    if hasattr(inner, "transform"):
        if isinstance(inner, detection.MaskRCNN):
            targets = [t | {"masks": create_masks(images, t["boxes"])} for t in targets]
        return model(list(images), targets)
    if hasattr(inner, "config"):
        labels = [
            {"class_labels": t["labels"], "boxes": normalize_boxes(images, t["boxes"])} for t in targets
        ]
        outputs = model(pixel_values=images, labels=labels)
        return {"loss": outputs.loss} | {name: term.detach() for name, term in outputs.loss_dict.items()}
    boxes, labels = (torch.cat([t[key] for t in targets]) for key in ("boxes", "labels"))
    image = torch.repeat_interleave(torch.tensor([len(t["boxes"]) for t in targets]))
    batch = {
        "img": images,
        "bboxes": normalize_boxes(images, boxes),
        "cls": labels[:, None].float(),
        "batch_idx": image.float(),
    }
    if hasattr(inner.model[-1], "ne"):  # An oriented head gets the same boxes, rotated.
        batch["bboxes"] = torch.column_stack([batch["bboxes"], boxes.sum(1) % torch.pi - torch.pi / 4])
    if hasattr(inner.model[-1], "proto"):
        batch["masks"] = create_masks(images, boxes)[:, ::4, ::4]
        batch["sem_masks"] = torch.zeros_like(images[:, 0, ::4, ::4])
    if hasattr(inner.model[-1], "kpt_shape"):
        centers = normalize_boxes(images, boxes)[:, None, :2].expand(-1, 2, -1)
        batch["keypoints"] = nn.functional.pad(centers, (0, 1), value=2)
    return dict(enumerate(model(batch)[0].view(-1)))


def run_step(model, batch, dtype=None):
    """Return the loss terms and the gradients of one seeded step."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        terms = compute_losses(model, *batch)
    sum(terms.values()).backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {name: value.detach() for name, value in terms.items()}, gradients


def assert_same_step(actual, expected, tolerance=1e-5):
    """`tolerance` is relative to each loss, and to the largest gradient."""
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=1e-6)
    largest = max(float(gradient.abs().max()) for gradient in expected[1].values())
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=tolerance * largest)


def assert_unchanged_by_attach(model, batches, dtype=None, tolerance=1e-5):
    plain = [run_step(model, batch, dtype) for batch in batches]
    with warnings.catch_warnings(action="error", category=UserWarning):
        handle = ak.attach(model)
    for batch, expected in zip(batches, plain, strict=True):
        assert_same_step(run_step(model, batch, dtype), expected, tolerance)
        for stage in handle.stages.values():
            assert len(stage.assignment.positives) == sum(len(t["boxes"]) for t in batch[1])
    assert handle.objects == sum(len(t["boxes"]) for _, targets in batches for t in targets)


def assert_finite_gradients(model, batch, dtype=None):
    terms, gradients = run_step(model, batch, dtype)
    assert all(value.isfinite().all() for value in [*terms.values(), *gradients.values()])
    assert sum(gradient.abs().sum() for gradient in gradients.values()) > 0
    return terms


@contextmanager
def register_spy(name):
    """Register "spy", the method `name` that appends each scene to the yielded list."""
    (base, preset), scenes = METHODS.entries[name], []

    class Spy(base):
        def assign(self, scene):
            scenes.append(scene)
            return super().assign(scene)

    ak.register("spy", **preset)(Spy)
    try:
        yield scenes
    finally:
        del METHODS.entries["spy"]


def run_example(framework):
    """Run the first example of a framework's page, and return its globals."""
    exec(first_example(f"hosts/{framework}.md"), names := {})
    return names
