"""What `adapters.py` times: each framework's native call and the attached one, on the same tensors."""

import copy
from dataclasses import replace
from functools import partial

import torch
import workloads
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

import assignkit as ak
from tests.adapters.frameworks import compute_losses, create_detr, normalize_boxes

TORCHVISION_MODELS = {"retinanet": detection.RetinaNet, "fcos": detection.FCOS, "rpn": detection.FasterRCNN}
MMDET_ASSIGNERS = {
    "maxiou": {"type": "MaxIoUAssigner", "pos_iou_thr": 0.5, "neg_iou_thr": 0.4},
    "atss": {"type": "ATSSAssigner", "topk": 9},
    "dsla": {"type": "DynamicSoftLabelAssigner"},
}


def create_model_pair(model):
    """Return `model` and an attached copy."""
    ak.attach(attached := copy.deepcopy(model))
    return model, attached


def create_yolo(spec, device, name="yolo11n"):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn import tasks
    from ultralytics.utils import LOGGER

    LOGGER.setLevel("ERROR")
    classes = {"seg": tasks.SegmentationModel, "pose": tasks.PoseModel, "obb": tasks.OBBModel}
    model_class = classes.get(name.partition("-")[2], tasks.DetectionModel)
    model = model_class(f"{name}.yaml", nc=spec.classes, verbose=False)
    model.args = get_cfg()
    return model.to(device).train()


def differentiate_loss(compute_loss, inputs):
    """Return the loss and its gradients."""
    loss = compute_loss().sum()
    return loss, *torch.autograd.grad(loss, inputs)


def add_task_tensors(name, spec, batch, prior_count):
    """Add random angles, keypoints or masks to `batch`, and return the head's further outputs for that task."""
    boxes, mask_size = batch["bboxes"], [side // 4 for side in spec.image_size]
    if name.endswith("obb"):
        batch["bboxes"] = torch.column_stack([boxes, (torch.rand(len(boxes)) - 0.25) * torch.pi])
        return {"angle": (torch.rand(spec.batch, 1, prior_count) - 0.25) * torch.pi}
    if name.endswith("pose"):
        points = boxes[:, None, :2] + boxes[:, None, 2:] * (torch.rand(len(boxes), 17, 2) - 0.5)
        batch["keypoints"] = torch.nn.functional.pad(points, (0, 1), value=2)
        return {"kpts": torch.randn(spec.batch, 51, prior_count)}
    if name.endswith("seg"):
        batch["masks"] = torch.randint(8, (spec.batch, *mask_size))
        return {
            "mask_coefficient": torch.randn(spec.batch, 32, prior_count),
            "proto": torch.randn(spec.batch, 32, *mask_size),
        }
    return {}


def create_yolo_loss_calls(name, spec, mode, device):
    """The whole loss with its backward pass, from the head's outputs."""
    layout = workloads.grid_layout(spec.image_size, spec.strides)
    data, image = workloads.make_batch(spec, layout, mode=mode), torch.empty(spec.batch, 0, *spec.image_size)
    sides = torch.cat([layout.points - data.pred_boxes[..., :2], data.pred_boxes[..., 2:] - layout.points], 2)
    distances = (sides.mT / layout.anchor_strides).clamp(0, 15)
    distributions = -2 * (torch.arange(16)[:, None] - distances[:, :, None]).abs().flatten(1, 2)
    inputs = [x.contiguous().to(device).requires_grad_() for x in (distributions, data.logits.mT)]
    levels = [torch.empty(spec.batch, 0, *shape, device=device) for shape in layout.level_shapes]
    outputs = {"boxes": inputs[0], "scores": inputs[1], "feats": levels}
    batch = {"bboxes": normalize_boxes(image, data.gt_boxes), "cls": data.gt_labels[:, None].float()}
    for key, value in add_task_tensors(name, spec, batch, len(layout.points)).items():
        inputs.append(outputs.setdefault(key, value.to(device).requires_grad_()))
    batch = {key: x.to(device) for key, x in (batch | {"batch_idx": data.gt_image.float()}).items()}
    models = create_model_pair(create_yolo(spec, device, name))
    return [
        partial(differentiate_loss, lambda model=model: model.loss(batch, outputs)[0], inputs)
        for model in models
    ]


def create_detr_loss_calls(name, spec, mode, device):
    """The whole loss of six decoder layers with its backward pass, without denoising queries."""
    image = torch.empty(0, 0, *spec.image_size)
    layers = [workloads.make_batch(spec, None, mode=mode, layer=layer) for layer in range(spec.layers + 1)]
    logits = torch.nn.functional.pad(torch.stack([x.logits for x in layers]), (0, int(name == "Detr")))
    boxes = normalize_boxes(image, torch.stack([x.pred_boxes for x in layers]))
    inputs = logits, boxes = [x.to(device).requires_grad_() for x in (logits, boxes)]
    labels = [
        {"boxes": normalize_boxes(image, x).to(device), "class_labels": classes.to(device)}
        for x, classes in layers[0].per_image()
    ]
    stacks, extra = [logits[1:], boxes[1:]], {}
    if name in ("RTDetr", "DFine"):
        stacks = [x.transpose(0, 1) for x in stacks]
        extra = {"enc_topk_logits": logits[0], "enc_topk_bboxes": boxes[0]}
    if name == "DFine":
        inputs.append(torch.randn(*stacks[1].shape[:3], 4 * 33, device=device, requires_grad=True))
        extra |= {"predicted_corners": inputs[2], "initial_reference_points": stacks[1].detach()}
    model = create_detr(name, decoder_layers=spec.layers, num_labels=spec.classes, num_queries=spec.queries)

    def compute_loss(model):
        return model.loss_function(logits[-1], labels, device, boxes[-1], model.config, *stacks, **extra)[0]

    return [partial(differentiate_loss, partial(compute_loss, x), inputs) for x in create_model_pair(model)]


def create_torchvision_calls(name, spec, mode, device):
    """The assignment up to the native dense targets; for FCOS, the whole loss without its backward pass."""
    backbone = torch.nn.Identity()
    backbone.out_channels = 32
    model = TORCHVISION_MODELS[name](backbone, spec.classes)
    module = getattr(model, "rpn", model)
    generator, strides = module.anchor_generator, [stride >> (name == "rpn") for stride in spec.strides]
    module.anchor_generator = AnchorGenerator(
        generator.sizes[: len(strides)], generator.aspect_ratios[: len(strides)]
    )
    shapes = workloads.level_shapes(spec.image_size, strides)
    images = ImageList(torch.empty(spec.batch, 0, *spec.image_size), [spec.image_size] * spec.batch)
    levels = [torch.empty(spec.batch, 0, *shape, device=device) for shape in shapes]
    objects = workloads.make_batch(spec, None, mode=None).per_image()
    targets, calls = [{"boxes": x.to(device), "labels": labels.to(device)} for x, labels in objects], []
    for copied in create_model_pair(model):
        module = getattr(copied, "rpn", copied)
        anchors = module.anchor_generator(images, levels)
        widths = {"cls_logits": spec.classes, "bbox_regression": 4, "bbox_ctrness": 1}
        values = {key: torch.tensor(-4.6 if key == "cls_logits" else 1.0, device=device) for key in widths}
        outputs = {key: values[key].expand(spec.batch, len(anchors[0]), n) for key, n in widths.items()}
        if name == "rpn":
            calls.append(
                lambda rpn=module, anchors=anchors: rpn.assign_targets_to_anchors(anchors, targets)[0]
            )
        elif name == "retinanet":
            copied.head.compute_loss = lambda *args: args[-1]
            calls.append(partial(copied.compute_loss, targets, outputs, anchors))
        else:
            outputs = {key: x.contiguous() for key, x in outputs.items()}
            calls.append(partial(copied.compute_loss, targets, outputs, anchors, [h * w for h, w in shapes]))
    return calls


def create_mmdet_calls(method, spec, mode, device):
    """The assigner, called for one image at a time as mmdet's heads do."""
    import peers
    from mmdet.registry import TASK_UTILS
    from mmengine.structures import InstanceData

    import assignkit.adapters.mmdet  # noqa: F401

    peer = peers.PEERS[f"mmdet.{method}"]
    layout, images = peer.layout(spec.image_size, spec.strides), []
    batch = workloads.make_batch(spec, layout, mode=mode if peer.predictions else None)
    points = torch.cat([layout.points, layout.anchor_strides[:, None].expand(-1, 2)], 1)
    for index, (boxes, labels) in enumerate(batch.per_image()):
        outputs = (
            {"scores": batch.logits[index], "bboxes": batch.pred_boxes[index]} if peer.predictions else {}
        )
        predicted = InstanceData(priors=points if method == "dsla" else layout.anchors, **outputs).to(device)
        levels = [layout.level_sizes] if method == "atss" else []
        images.append([predicted, *levels, InstanceData(bboxes=boxes, labels=labels).to(device)])
    assigners = map(TASK_UTILS.build, [MMDET_ASSIGNERS[method], {"type": "AssignKit", "method": method}])
    return [lambda x=x: [x.assign(*image).gt_inds for image in images] for x in assigners]


def create_yolo_step_calls(spec, mode, device):
    """Forward, loss, backward and SGD of an untrained YOLO11n: batch 16 in float16 on CUDA, else batch 2."""
    spec = replace(spec, batch=16 if device == "cuda" else 2, image_size=(640, 640))
    objects = workloads.make_batch(spec, None, mode=None).per_image()
    targets = [{"boxes": boxes, "labels": labels} for boxes, labels in objects]
    images = torch.rand(spec.batch, 3, 640, 640, device=device)

    def run_step(model, optimizer):
        with torch.autocast(device, enabled=device == "cuda"):
            sum(compute_losses(model, images, targets).values()).backward()
        optimizer.step()
        optimizer.zero_grad()

    models = create_model_pair(create_yolo(spec, device))
    return [partial(run_step, model, torch.optim.SGD(model.parameters(), 0.0)) for model in models]


# Each case's function, and its workloads.
CASES = {
    **{
        name: (partial(create_yolo_loss_calls, name), ["yolo", "crowd"])
        for name in ("yolo11n", "yolo11n-obb")
    },
    **{name: (partial(create_yolo_loss_calls, name), ["yolo"]) for name in ("yolo11n-seg", "yolo11n-pose")},
    **{
        name: (partial(create_detr_loss_calls, name), ["detr"])
        for name in ("Detr", "DeformableDetr", "RTDetr", "DFine")
    },
    **{name: (partial(create_torchvision_calls, name), ["coco"]) for name in TORCHVISION_MODELS},
    **{f"mmdet.{name}": (partial(create_mmdet_calls, name), ["coco"]) for name in MMDET_ASSIGNERS},
    "yolo11n-step": (create_yolo_step_calls, ["yolo", "crowd"]),
}
