"""A replacement for the `loss_function` of transformers' DETRs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torchvision.ops import box_convert
from transformers import Trainer
from transformers.loss.loss_utils import LOSS_MAPPING

from assignkit.adapters import verification
from assignkit.adapters.attachment import Attachment
from assignkit.adapters.compatibility import AttachOptions, create_stage
from assignkit.adapters.patching import Adapter, call_and_observe, wrap_method
from assignkit.adapters.queries import QUERY_HEAD, convert_query_matches, create_query_scenes, match_layers
from assignkit.adapters.transformers import loss
from assignkit.adapters.transformers.trainer import train_with_callback
from assignkit.errors import InputError
from assignkit.losses.decoder_layers import convert_softmax_to_log_odds
from assignkit.methods import create_assigner
from assignkit.options import parse_name_and_options
from assignkit.structures import Pairs, Scene
from assignkit.structures.compile_utils import run_eagerly


class Criterion(Adapter):
    """A verified replacement for a DETR's loss function: `model.loss_function = Criterion(model, repeat=2)`.

    Args:
        model: A `ForObjectDetection` model.
        method, options: As for `attach`. The option `class_loss` replaces the model's class loss.

    Attributes:
        image_size: (H, W) of the model's input, to which the recorded scenes are scaled.
    """

    def __init__(self, model: Any, method: str | None = None, **options: Any) -> None:
        stock_function = LOSS_MAPPING.get(getattr(model, "loss_type", None))
        self._name, title = getattr(stock_function, "__name__", ""), type(model).__name__
        if self._name not in loss.PARAMETERS:
            raise InputError(f"{title} is not supported. Expected a loss in {list(loss.PARAMETERS)}.")
        self._parameters = loss.PARAMETERS[self._name]
        native = loss.get_matcher_options(self._name, model.config)
        head = replace(QUERY_HEAD, num_classes=model.config.num_labels, native_options=native)
        head = replace(head, loss_options=frozenset(["class_loss"]))
        if isinstance(method, str) and "groups" in native and hasattr(create_assigner(method), "groups"):
            options = {"groups": native["groups"]} | options
        stage = create_stage(head, AttachOptions.parse(method, options))
        class_loss = (options | parse_name_and_options(method or "hungarian")[1]).get("class_loss")
        stage.spec += f" with {class_loss}" if class_loss else ""

        super().__init__(nn.Module().eval(), Attachment({"decoder": create_stage(head)}))
        self._native, self._class_loss, self.image_size = model.loss_function, None, verification.PROBE_SIZE
        with verification.isolate_probe():
            probe, inputs = self._create_probe(model.config)
            change = verification.find_hook_change(model, "loss_function", f"{self._parameters} kwargs")
            difference = verification.find_difference(lambda: probe(self._native), probe, *inputs)
            self.handle.stages, self._class_loss = {"decoder": stage}, class_loss
            # With a method, the stock function's values may differ, because the method replaces its matcher.
            is_tolerated = self._native is stock_function and verification.VALUE_DIFFERENCE in str(difference)
            change = change or (None if stage.name and is_tolerated else difference)
            verification.handle_change(self.handle, "transformers", change, "decoder")
            verification.handle_change(self.handle, "transformers", difference)
            verification.try_stages(self.handle, "transformers", probe, "decoder")
        self.model = model
        wrap_method(Trainer, "train", train_with_callback)

    def _create_probe(self, config: Any) -> tuple[Callable[..., dict[str, Tensor]], list[Tensor]]:
        """Return a function that runs a loss function on a test batch, and the inputs that require a gradient."""
        objects, (height, width) = verification.create_probe_objects(config.num_labels), self.image_size
        boxes = box_convert(objects.boxes, "xyxy", "cxcywh") / torch.tensor([width, height] * 2)
        images = zip(boxes.split(objects.counts), objects.labels.split(objects.counts), strict=True)
        labels = [{"boxes": boxes, "class_labels": classes} for boxes, classes in images]
        outputs = loss.create_probe_outputs(self._name, config, objects.counts)

        def compute_terms(function: Callable[..., loss.LossResult] = self) -> dict[str, Tensor]:
            total, terms, _ = function(labels=labels, device=boxes.device, config=config, **outputs)
            return {"the total": total, **terms}

        return compute_terms, [x for x in outputs.values() if getattr(x, "requires_grad", False)]

    def install_hooks(self) -> None:
        super().install_hooks()
        self.patches.set_attribute(self.model, "_loss_function", self)
        self.patches.add_hook(self.model.register_forward_pre_hook, self._record_size, with_kwargs=True)

    def _record_size(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if (pixels := args[0] if args else kwargs.get("pixel_values")) is not None:
            self.image_size = tuple(pixels.shape[-2:])

    @run_eagerly
    def __call__(self, *args: Any, **kwargs: Any) -> loss.LossResult:
        """Take the arguments of the native loss function, and return its results."""
        stage, names, calls = self.handle.first_stage, self._parameters.split(), list[Any]()
        arguments: Any = {name: kwargs.get(name) for name in names} | dict(zip(names, args, strict=False))

        def match_queries(logits: Tensor, boxes: Tensor, targets: loss.Targets) -> Pairs:
            groups, query_count = getattr(stage.loss.method, "groups", 1), logits.shape[2]
            if self._name.startswith("LwDetr"):  # In evaluation, its groups may leave a remainder.
                logits, boxes = (x[:, :, : query_count // groups * groups] for x in (logits, boxes))
            scenes = self._create_scenes(logits, boxes, targets, arguments["config"])
            pairs = match_layers(stage, scenes, 0, self.model.training)
            return Pairs(pairs.owner, pairs.prior, pairs.slot // logits.shape[2] * query_count + pairs.prior)

        def record_native_matches(_: object) -> None:
            (layer, labels, *_), matches = next(call for call in calls if isinstance(call[1], list))
            outputs = layer["logits"][None], layer["pred_boxes"][None]
            (scene,) = self._create_scenes(*outputs, loss.concatenate_labels(labels), arguments["config"])
            stage.record_result(convert_query_matches(scene, matches), self.model.training)

        if not stage.is_observer:
            with torch.autocast(arguments["logits"].device.type, enabled=False):
                return loss.compute_detr_loss(self._name, arguments, match_queries, self._class_loss)
        # The native function builds its matcher in each call, so only a global hook sees the result.
        with register_module_forward_hook(lambda module, *call: calls.append(call)):
            return call_and_observe(lambda: self._native(*args, **kwargs), record_native_matches)

    def _create_scenes(self, logits: Tensor, boxes: Tensor, targets: Any, config: Any) -> list[Scene]:
        softmax = self._name == "ForObjectDetectionLoss"
        if not getattr(config, "use_focal_loss", True):  # Its cost is a softmax without a background class.
            logits, softmax = nn.functional.pad(logits, (0, 1), value=-torch.inf), True
        if softmax and (self._class_loss or not self.handle.loss.method.supports_softmax):
            logits, softmax = convert_softmax_to_log_odds(logits), False
        return create_query_scenes(logits, boxes, targets, self.image_size, self.handle.progress, softmax)
