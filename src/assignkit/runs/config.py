"""The typed settings of a training run."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from assignkit.data.augment import AugmentConfig
from assignkit.models.config import DetectConfig, NetworkConfig
from assignkit.models.detr.config import DetrConfig
from assignkit.models.rcnn.config import RcnnConfig
from assignkit.options import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

ImageSide = Annotated[int, Meta(ge=32, le=16384)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class OptimConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The optimizer and its schedule.

    Args:
        name: "muon" uses Muon for hidden weight matrices and AdamW for all other parameters.
        lr: The peak learning rate.
        backbone_lr: The factor on `lr` for a pretrained backbone.
        output_lr: The factor on `lr` for the layers that output logits and boxes.
        method_lr: The factor on `lr` for the parameters of a method, such as AutoAssign's center prior.
        momentum: Also AdamW's first beta.
        beta2: The second beta of "adamw".
        weight_decay: Applies to weight matrices; not to biases, normalization layers or the parameters of a method.
        warmup_steps: The length of the linear warm-up. It is at most a tenth of the budget.
        schedule: "linear" decays to 0; "steps" divides by 10 at each of `drops`.
        drops: The milestones, as fractions of the budget. The default is 60k and 80k of the 90k steps of "1x".
        clip: The maximum gradient norm. None: no clipping.
        average: The maximum decay of the exponential moving average (EMA) of the weights. 0: no EMA.
    """

    name: Literal["muon", "adamw", "sgd"] = "muon"
    lr: PositiveFloat = 4e-3
    backbone_lr: NonNegativeFloat = 0.5
    output_lr: NonNegativeFloat = 3.0
    method_lr: NonNegativeFloat = 0.25
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    beta2: Annotated[float, Meta(ge=0, lt=1)] = 0.99
    weight_decay: NonNegativeFloat = 0.05
    warmup_steps: NonNegativeInt = 30
    schedule: Literal["linear", "steps"] = "linear"
    drops: tuple[Fraction, ...] = (2 / 3, 8 / 9)
    clip: PositiveFloat | None = 10.0
    average: Annotated[float, Meta(ge=0, lt=1)] = 0.999


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """All settings of a run.

    Args:
        method: The name of a method, optionally followed by options: "autoassign:prior=fixed".
        model: The detector architecture.
        weighting: A sample weighting, optionally followed by options: "swn:clamp=1". None: the method's own.
        proposals: COCO results files with the proposals for a model that generates none.
        preset: The name of the defaults for all other settings.
        weights: A run directory whose weights and architecture this run starts from.
        oriented: Learn oriented boxes, (cx, cy, w, h, angle), instead of upright ones.
        nms_free: Also train a one-to-one head, whose highest scores are the detections without NMS.
        size: The long side of the input in pixels, as a range from which each batch samples one value.
        max_size: If set, `size` is the short side, and this is the maximum long side.
        eval_size: The size for validation and prediction. None: the maximum of `size`.
        epochs: The budget in passes over the training split.
        steps: The budget in batches.
        minutes: The budget in wall time. With several budgets, the first that is used up ends the run.
        eval_every: The validation interval in epochs. 0: only at the end.
        early_stopping: Stop after this many consecutive validations without a higher AP. None: never.
        batch_size: The number of images per step, over all processes.
        seed: Seeds the initial weights, the image order, the augmentation and a random validation split.
        device: "auto", or a PyTorch device type.
        precision: "auto" selects the fastest that the hardware supports natively.
        cuda_graph: On CUDA, replay each training step as a CUDA graph if the model and the method have static shapes.
        workers: The number of loader processes. None: chosen from the device and the core count.
        cache_mb: CPU memory for decoded training images, and as much again for validation inputs. 0: no cache.
        trackers: The experiment trackers that receive the settings and the metrics.
    """

    method: str = "autoassign"
    model: str = "fcos"
    weighting: str | None = None
    proposals: tuple[str, ...] = ()
    preset: str = "default"
    weights: str | None = None
    oriented: bool = False
    nms_free: bool = False
    size: tuple[ImageSide, ImageSide] = (640, 640)
    max_size: ImageSide | None = None
    eval_size: ImageSide | None = None
    epochs: PositiveInt | None = 50
    steps: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    eval_every: NonNegativeInt = 1
    early_stopping: PositiveInt | None = None
    batch_size: PositiveInt = 4
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    device: str = "auto"
    precision: Precision = "auto"
    cuda_graph: bool = True
    workers: NonNegativeInt | None = None
    cache_mb: NonNegativeInt = 2048
    trackers: tuple[Literal["wandb", "mlflow"], ...] = ()
    network: NetworkConfig = NetworkConfig()
    rcnn: RcnnConfig = RcnnConfig()
    detr: DetrConfig = DetrConfig()
    augment: AugmentConfig = AugmentConfig()
    optim: OptimConfig = OptimConfig()
    detect: DetectConfig = DetectConfig()

    def __post_init__(self) -> None:
        if self.size[0] > self.size[1]:
            raise ValueError(f"size must be an ascending range, got {self.size[0]}:{self.size[1]}")
        if self.epochs is None and self.steps is None and self.minutes is None:
            raise ValueError("a run needs a budget: give epochs, steps or minutes")

    @property
    def inference_size(self) -> int:
        """The input size for validation and prediction."""
        return self.eval_size or self.size[1]
