"""Small seeded scenes, with the edge cases of sparse candidate selection."""

import math
import random
from dataclasses import fields, replace

import torch

import assignkit as ak

CLASS_COUNT = 3
PROGRESS = 0.7  # for the methods with a schedule
LAYOUTS = ["plain", "odd", "uneven", "anchors", "strip", "long"]
BOX_KINDS = ["real", "integer"]
PREDICTION_KINDS = ["untrained", "learning", "shuffled", "equal", "high"]
MASK_KINDS = [None, "padding", "random"]


def make_grid(layout, offset):
    """Return a grid and its image's (H, W)."""
    size, strides = {
        "plain": ((128, 160), [8, 16, 32]),
        "odd": ((117, 203), [8, 16, 32, 64, 128]),
        "uneven": ((131, 150), [(7, 8), (14, 15), (26, 30)]),
        "anchors": ((83, 101), [8, 16, 32]),
        "strip": ((15, 210), [8, 16, 32]),
        "single": ((96, 120), [8]),
        "large": ((512, 640), [8, 16, 32, 64, 128]),
        "long": ((420, 40), [8, 16]),
    }[layout]
    stride_pairs = [stride if isinstance(stride, tuple) else (stride, stride) for stride in strides]
    shapes = [(math.ceil(size[0] / y), math.ceil(size[1] / x)) for y, x in stride_pairs]
    anchors = (
        ak.Anchors(scale=3, octaves=2, ratios=(0.5, 1, 2)).boxes(strides) if layout == "anchors" else None
    )
    return ak.Grid(shapes, strides, offset, anchors), size


def _draw_box(rng, size, previous_boxes):
    """Return a box that is ordinary, tiny, thin, image-sized, on or past the border, or equal to or inside another."""
    height, width = size
    kind = rng.choice(["plain"] * 4 + ["tiny", "thin", "full", "border", "past", "copy", "nested"])
    x, y = rng.uniform(0, width), rng.uniform(0, height)
    w, h = (2 ** rng.uniform(3, 6.8 if min(size) < 500 else 8.5) for _ in "wh")
    if kind == "copy" and previous_boxes:
        return rng.choice(previous_boxes)
    if kind == "nested" and previous_boxes:
        x1, y1, x2, y2 = rng.choice(previous_boxes)
        x, y, w, h = (
            (x1 + x2) / 2,
            (y1 + y2) / 2,
            (x2 - x1) * rng.uniform(0.3, 1),
            (y2 - y1) * rng.uniform(0.3, 1),
        )
    elif kind == "tiny":
        w, h = rng.uniform(1, 7), rng.uniform(1, 7)
    elif kind == "thin":
        w, h = rng.sample([rng.uniform(1, 5), rng.uniform(40, 120)], 2)
    elif kind == "full":
        return [0, 0, width, height]
    elif kind == "past":
        x, y = rng.choice([(-rng.uniform(0, 30), y), (x, height + rng.uniform(0, 30))])
    box = [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
    return (
        [min(max(v, 0), end) for v, end in zip(box, (width, height) * 2, strict=True)]
        if kind == "border"
        else box
    )


def make_objects(seed, counts, size, integer=False):
    """Return unsorted objects. Integer boxes have multiples of 1 or 4 pixels as coordinates, so that scores tie."""
    rng, rows = random.Random(seed), []
    for image, count in enumerate(counts):
        boxes = []
        for _ in range(count):
            box = _draw_box(rng, size, boxes)
            if integer:
                step = rng.choice([1, 4])
                x1, y1, x2, y2 = (round(v / step) * step for v in box)
                box = [x1, y1, max(x2, x1 + step), max(y2, y1 + step)]
            boxes.append(box)
        rows += [[*box, rng.randrange(CLASS_COUNT), image] for box in boxes]
    rng.shuffle(rows)
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return ak.Objects(table[:, :4], table[:, 4].long(), table[:, 5].long(), len(counts))


def make_predictions(seed, objects, grid, kind="learning"):
    """Return random predictions. For "learning", each is interpolated towards a nearby object."""
    generator = torch.Generator().manual_seed(seed)
    batch_size, count = objects.batch_size, len(grid)

    def draw_normal(*tail):
        return torch.randn(batch_size, count, *tail, generator=generator)

    half_sizes = (grid.prior_strides * 2).repeat(1, 2) * torch.tensor([-1, -1, 1, 1])
    if kind == "equal":  # eighths are exact in float32, and keep the edges off those of integer boxes
        boxes = (grid.points.repeat(1, 2) + half_sizes * 1.125 + 0.125).expand(batch_size, -1, -1)
        return ak.Predictions(
            torch.full_like(draw_normal(CLASS_COUNT), -2), boxes.clone(), torch.zeros(batch_size, count)
        )
    boxes = grid.points.repeat(1, 2) + half_sizes * (0.2 * draw_normal(4)).exp()
    logits, objectness = -4.6 + 0.1 * draw_normal(CLASS_COUNT), 0.1 * draw_normal()
    if kind == "untrained":
        return ak.Predictions(logits, boxes, objectness)
    accuracy, distance_noise, noise = (
        (1 + 1.5 * draw_normal()).sigmoid(),
        0.3 * draw_normal(),
        0.05 * draw_normal(4),
    )
    logits, objectness = logits + draw_normal(CLASS_COUNT), draw_normal()
    for image in objects.image.unique():
        image_boxes, labels = objects.boxes[objects.image == image], objects.labels[objects.image == image]
        sizes = (image_boxes[:, 2:] - image_boxes[:, :2]).clamp(min=1)
        distance = (
            (grid.points[:, None] - (image_boxes[:, :2] + image_boxes[:, 2:]) / 2) / (sizes + 16)
        ).norm(dim=2)
        distance, nearest = (
            distance + distance_noise[image, :, None] * torch.arange(len(image_boxes)).cos()
        ).min(1)
        weight = (accuracy[image] * 1.3 * (1.5 - distance).clamp(0, 1)).clamp(max=1)
        corner = image_boxes[nearest, :2] + noise[image, :, :2] * sizes[nearest]
        target_boxes = torch.cat([corner, corner + sizes[nearest] * noise[image, :, 2:].exp()], 1)
        boxes[image] = boxes[image].lerp(target_boxes, weight[:, None])
        logits[image, torch.arange(count), labels[nearest]] += 5 * weight
    if kind == "shuffled":
        order = torch.randperm(count, generator=generator)
        logits, boxes = logits[:, order], boxes[:, order]
    elif kind == "high":
        logits, objectness = 2 * draw_normal(CLASS_COUNT), 2 * draw_normal()
    return ak.Predictions(logits, boxes, objectness)


def make_valid(seed, grid, size, batch_size, kind):
    """Return a (B, N) mask of the priors inside a smaller unpadded image, or of a random two thirds."""
    generator = torch.Generator().manual_seed(seed)
    if kind == "random":
        return torch.rand(batch_size, len(grid), generator=generator) < 0.67
    extent = torch.tensor(size[::-1]) * (0.5 + 0.5 * torch.rand(batch_size, 1, 2, generator=generator))
    return (grid.points - grid.offset * grid.prior_strides < extent).all(2)


def make_scene(seed=0, layout="plain", boxes="real", predictions="learning", mask=None, counts=(5, 0, 8)):
    grid, size = make_grid(layout, offset=0.5 * (seed % 2))
    objects = make_objects(seed, counts, size, integer=boxes == "integer")
    valid = make_valid(seed, grid, size, len(counts), mask) if mask else None
    return ak.Scene(objects, grid, make_predictions(seed, objects, grid, predictions), size, valid, PROGRESS)


def draw_scene_arguments(seed):
    """Return arguments of `make_scene`. Any 30 consecutive seeds combine every layout with every kind of prediction."""
    rng = random.Random(seed)
    return {
        "seed": rng.randrange(1 << 30),
        "layout": LAYOUTS[seed % len(LAYOUTS)],
        "predictions": PREDICTION_KINDS[seed % len(PREDICTION_KINDS)],
        "boxes": rng.choice(BOX_KINDS),
        "mask": rng.choice([None, *MASK_KINDS]),
        "counts": rng.choice([(5, 0, 8), (1, 12), (0, 2, 3)]),
    }


def make_scene_from_boxes(boxes, labels=None, ignore=None, grid=None, predictions="untrained", seed=0):
    """Return a scene of one image of 128 x 160 pixels with these boxes."""
    grid, size = grid or make_grid("plain", 0.5)[0], (128, 160)
    boxes, image = (
        torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
        torch.zeros(len(boxes), dtype=torch.long),
    )
    labels = image if labels is None else torch.tensor(labels)
    objects = ak.Objects(boxes, labels, image, 1, None if ignore is None else torch.tensor(ignore))
    return ak.Scene(
        objects, grid, make_predictions(seed, objects, grid, predictions), size, progress=PROGRESS
    )


def with_ignore_regions(scene):
    """Return `scene` with every third object as an ignore region."""
    objects = scene.objects
    ignore = torch.arange(len(objects)) % 3 == 0
    return replace(
        scene, objects=ak.Objects(objects.boxes, objects.labels, objects.image, objects.batch_size, ignore)
    )


def orient_scene(scene, seed=None):
    """Return `scene` with oriented boxes: at angle 0, or with a `seed`, each prediction near some object's angle."""
    objects = scene.objects
    boxes, predicted = ak.ops.to_oriented(objects.boxes), ak.ops.to_oriented(scene.predictions.boxes)
    if seed is not None:
        generator = torch.Generator().manual_seed(seed)
        boxes[:, 4] = 6 * torch.rand(len(boxes), generator=generator) - 3
        nearest = ak.ops.iou(scene.predictions.boxes[:, :, None], objects.boxes).argmax(2)
        predicted[..., 4] = boxes[nearest, 4] + 0.15 * torch.randn(scene.shape, generator=generator)
    objects = ak.Objects(boxes, objects.labels, objects.image, objects.batch_size, objects.ignore)
    return replace(scene, objects=objects, predictions=replace(scene.predictions, boxes=predicted))


def select_image(scene, index):
    """Return a scene of only the image `index`."""
    objects, is_selected = scene.objects, scene.objects.image == index
    predictions = ak.Predictions(**{name: value[index, None] for name, value in get_outputs(scene).items()})
    selected = ak.Objects(
        objects.boxes[is_selected], objects.labels[is_selected], objects.image[is_selected] - index, 1
    )
    return replace(scene, objects=selected, predictions=predictions)


def get_outputs(scene):
    """Return the tensors of a scene's predictions, by name."""
    values = {field.name: getattr(scene.predictions, field.name) for field in fields(ak.Predictions)}
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def with_outputs(scene, **replacements):
    return replace(scene, predictions=replace(scene.predictions, **replacements))


def map_outputs(scene, function):
    return with_outputs(scene, **{name: function(value) for name, value in get_outputs(scene).items()})


def move_scene(scene, device):
    moved = (
        {name: value.to(device) for name, value in get_outputs(scene).items()} if scene.predictions else {}
    )
    return replace(
        scene,
        objects=scene.objects.to(device),
        predictions=scene.predictions and replace(scene.predictions, **moved),
    )
