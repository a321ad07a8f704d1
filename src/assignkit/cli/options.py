"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

if TYPE_CHECKING:
    from assignkit.runs.run import Run

Data = Annotated[
    Path, Argument(help="A dataset's directory or annotation file: COCO, VOC, YOLO or WIDER FACE.")
]
RunPath = Annotated[Path, Argument(help="A run directory, written by train.")]
ModelPath = Annotated[
    Path, Argument(help="A run directory, an Ultralytics .pt or .yaml file, or a transformers directory.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Tta = Annotated[
    bool,
    Option("--tta", help="Run each image at four sizes, with and without a flip, and merge the detections."),
]
MaxDetections = Annotated[
    int | None,
    Option(help="The maximum number of detections per image. Default: 100, or more for crowded data."),
]
OptionalMaxDetections = Annotated[
    int | None,
    Option(help="The maximum number of detections per image. Default: all that reach --min-score."),
]
MinScore = Annotated[
    float | None, Option(help="The confidence threshold. Default: the run's best-F1 threshold, or 0.3.")
]
TileSize = Annotated[
    int | None, Option(metavar="SIZE", help="Detect at full resolution, in overlapping tiles of SIZE pixels.")
]
Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", metavar="FILE", help="A Python file to import first, which registers a method."),
]
ProposalFiles = Annotated[
    list[Path] | None,
    Option(
        "--proposals",
        metavar="FILE",
        help="A COCO results file of candidate boxes, for fast-rcnn. Repeatable.",
    ),
]
InferenceOverrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting for inference, such as eval_size=800. Repeatable."),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting, such as optim.lr=0.002. Repeatable."),
]
Model = Annotated[
    str | None,
    Option(
        help="fcos, retinanet, faster-rcnn, fast-rcnn, mask-rcnn, iou-net, "
        "detr, deformable-detr or efficient-detr. Default: the method's usual one."
    ),
]
Weighting = Annotated[
    str | None, Option(help="focal, varifocal, random, ohem, kl or swn. Default: the method's own.")
]
Preset = Annotated[
    str | None,
    Option(
        help="A size of the dense model: small (the default), medium or large. Or paper: the published recipe."
    ),
]
Oriented = Annotated[
    bool | None, Option("--oriented/--no-oriented", help="Learn oriented (rotated) boxes. Dense models only.")
]
NmsFree = Annotated[
    bool | None,
    Option(
        "--nms-free/--no-nms-free", help="Add a one-to-one head, and detect without NMS. Dense models only."
    ),
]
Backbone = Annotated[str | None, Option(help="Any timm model.")]
Size = Annotated[
    str | None, Option(help="The input size, 320, or a range, 480:960. Default: from the objects' sizes.")
]
BatchSize = Annotated[int | None, Option(help="Images per step, over all processes.")]
TrainingDevice = Annotated[str | None, Option(help="auto, cpu, cuda or mps. Default: auto.")]

_SETTING_FLAGS = (
    "method",
    "model",
    "weighting",
    "proposals",
    "preset",
    "weights",
    "oriented",
    "nms_free",
    "backbone",
    "size",
    "epochs",
    "minutes",
    "batch_size",
    "seed",
    "device",
)


def load_run(run: Path, device: str, overrides: list[str] | None) -> "Run":
    """Load a run for inference, with the --set `overrides`."""
    from assignkit.inference.loading import load
    from assignkit.runs.device import keep_freed_memory
    from assignkit.runs.settings import parse_overrides

    loaded = load(run, **{"device": device} | parse_overrides(overrides or ()))
    if next(loaded.model.parameters()).is_cpu:
        keep_freed_memory()
    return loaded


def collect_settings(context: Context) -> dict[str, Any]:
    """Return the training settings of a command's flags, overridden by the --set values."""
    from assignkit.runs.settings import parse_overrides

    flags = {name: context.params.get(name) for name in _SETTING_FLAGS}
    settings = {name: value for name, value in flags.items() if value not in (None, (), [])}
    return settings | parse_overrides(context.params["overrides"] or ())
