"""Every method with its defaults, and with each option moved."""

import assignkit as ak

OPTIONS = {
    "atss": [{"topk": 1}, {"topk": 4}, {"topk": 30}, {"similarity": "nwd"}, {"similarity": "rfla"}],
    "atss-loss": [{"threshold": 3.0, "box_weight": 0.5, "topk": 5}],
    "autoassign": [
        {"prior": "shared", "overlap": "last"},
        {"prior": "fixed", "confidence": "class"},
        {"prior": "none", "objectness": "none"},
        {"confidence": "box", "objectness": "explicit"},
        {"confidence": "none", "negatives": "zero"},
        {"prior": "none", "confidence": "none", "negatives": "one"},
        {"temperature": 0.05, "box_weight": 12.0, "pos_weight": 1.0, "neg_weight": 0.5, "center_weight": 2.0},
    ],
    "dsla": [{"radius": None}, {"topk": 3, "radius": 1.0}, {"topk": 40, "radius": 6.0, "iou_weight": 1.0}],
    "dw": [{"sigma": 3.0, "box_weight": 2.0, "pos_weight": 1.0}],
    "fcos": [
        {"radius": None},
        {"radius": 0.75, "reach": 4.0},
        {"radius": 2.5, "reach": 3.0, "closed": False},
    ],
    "freeanchor": [
        {"topk": 5, "threshold": 0.3, "alpha": 0.25},
        {"topk": 120, "gamma": 1.5, "box_weight": 0.3, "beta": 1.0},
    ],
    "hungarian": [
        {"repeat": 3},
        {"class_weight": 1.0, "l1_weight": 2.0, "giou_weight": 4.0, "focal_alpha": 0.4, "focal_gamma": 1.5},
        {"class_loss": "varifocal"},
        {"class_loss": "matchability"},
        {"class_loss": "iou-aware"},
        {"class_loss": "stable", "cost": "stable"},
    ],
    "mal": [
        {"selection": "all", "topk": 7, "low": None},
        {"selection": "top-1", "confidence": "loss"},
        {"topk": 20, "box_weight": 2.0, "beta": 1.0, "low": 0.1},
    ],
    "maxiou": [
        {"beta": 0.11},
        {"similarity": "rfla"},
        {"low_quality": "torchvision"},
        {"low_quality": None, "low": 0.5},
        {"high": 0.7, "low": 0.3, "min_iou": 0.3},
        {"high": 0.25, "low": 0.05, "low_quality": "torchvision", "min_iou": 0.1},
    ],
    "maxiou-loss": [
        {"threshold": 2.5, "box_weight": 0.5, "low_quality": "torchvision"},
        {"threshold": 0.3, "box_weight": 0.1, "low_quality": None},
    ],
    "nwd": [{"scale": 40.0, "low_quality": "torchvision"}, {"high": 0.2, "low": 0.1, "low_quality": None}],
    "ota": [
        {"radius": None},
        {"k": 4},
        {"radius": 1.0, "topk": 5, "iou_weight": 3.0},
        {"epsilon": 0.5, "rounds": 7},
    ],
    "paa": [{"variant": "mmdet"}, {"topk": 3, "threshold": 0.3}],
    "poto": [{"alpha": 0.5, "radius": 2.2}, {"radius": None}],
    "rfla": [{"topk": 1, "topk2": 0}, {"topk": 12, "topk2": 5, "shrink": 0.5}],
    "simota": [{"radius": None}, {"radius": 0.6}, {"radius": 3.0, "topk": 25, "iou_weight": 1.0}],
    "simota-2021": [{"radius": 1.0, "topk": 20}],
    "tal": [
        {"topk": 13, "alpha": 1.0, "widen": False},
        {"topk": 7, "topk2": 1},
        {"topk2": 4, "beta": 2.0, "bins": 3},
    ],
    "tood": [{"topk": 3, "alpha": 0.5, "beta": 2.0}, {"topk": 60}],
    "yolov5": [
        {"max_ratio": 2.0, "box_weight": 0.2},
        {"max_ratio": 9.0, "class_weight": 4.0, "objectness_weight": 0.5},
    ],
}

VARIANTS = [(name, options) for name in ak.list_methods() for options in [{}, *OPTIONS.get(name, [])]]


def format_variant(name, options):
    return ":".join([name, *(f"{key}={value}" for key, value in options.items())])
