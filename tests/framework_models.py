"""Small models of each framework, as users save or build them, for the commands that take one."""

import os
from collections import OrderedDict

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

os.environ["YOLO_OFFLINE"] = "true"

SMALL_YOLO = {
    "nc": 2,
    "backbone": [[-1, 1, "Conv", [channels, 3, 2]] for channels in (8, 16, 32, 32, 32)],
    "head": [[[2, 3, 4], 1, "Detect", ["nc"]]],
}


def save_yolo_checkpoint(directory, names, size=96, *, oriented=False):
    """Save a YOLO with random weights whose outputs depend on the image, in the format of its trainer."""
    from ultralytics.nn.tasks import DetectionModel, OBBModel

    torch.manual_seed(0)
    definition = SMALL_YOLO | ({"head": [[[2, 3, 4], 1, "OBB", ["nc", 1]]]} if oriented else {})
    network = (OBBModel if oriented else DetectionModel)(definition | {"nc": len(names)}, verbose=False)
    network.names = dict(enumerate(names))
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, nn.Conv2d) and module.weight.requires_grad:
                nn.init.normal_(module.weight, std=1.5 * module.weight[0].numel() ** -0.5)
        for branch in network.model[-1].cv3:
            branch[-1].bias.fill_(-3)
    train_args = {"imgsz": size, "task": "obb" if oriented else "detect", "epochs": 2, "mosaic": 0.5}
    torch.save({"model": network, "train_args": train_args}, directory / "best.pt")
    return directory / "best.pt"


class TwoLevelBackbone(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 32, 8, 8)

    def forward(self, images):
        features = super().forward(images + torch.linspace(0, 1, images[0].numel()).view(images.shape[1:]))
        return OrderedDict({"0": features, "1": features[..., ::2, ::2]})


def create_torchvision_model(kind, num_classes=3):
    torch.manual_seed(0)
    settings = {"min_size": 72, "max_size": 120}
    anchors = AnchorGenerator(((16,), (32,)), ((0.5, 1.0, 2.0),) * 2)
    if kind == "faster-rcnn":
        settings |= {
            "rpn_anchor_generator": anchors,
            "rpn_post_nms_top_n_test": 30,
            "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 2, 1),
            "box_head": detection.faster_rcnn.TwoMLPHead(128, 16),
            "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, num_classes),
        }
        return detection.FasterRCNN(TwoLevelBackbone(), **settings)
    if kind == "fcos":
        anchors = AnchorGenerator(((8,), (16,)), ((1.0,),) * 2)
    model_class = detection.FCOS if kind == "fcos" else detection.RetinaNet
    model = model_class(TwoLevelBackbone(), num_classes, anchor_generator=anchors, **settings)
    logits = model.head.classification_head.cls_logits
    nn.init.zeros_(logits.bias)
    nn.init.normal_(logits.weight, std=0.1 if kind == "fcos" else 10)
    return model


def create_transformers_model(directory):
    """Return a small DETR and its image processor, after saving both in `directory`."""
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        hidden_sizes=[16] * 4, depths=[1] * 4, embedding_size=8, layer_type="basic", out_indices=[4]
    )
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=32,
        num_queries=10,
        id2label={0: "red", 1: "blue"},
        init_std=0.3,
        **layers,
    )
    model = transformers.DetrForObjectDetection(config)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 100})
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor
