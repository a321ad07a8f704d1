"""What RetinaNet, FCOS and the RPN share: a head on a feature pyramid, and an `AnchorGenerator`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from assignkit.adapters.attachment import Attachment
from assignkit.adapters.convert import GridCache
from assignkit.adapters.patching import Adapter
from assignkit.adapters.verification import PROBE_SIZE, create_probe_objects, find_hook_change
from assignkit.ops.boxes import decode_boxes
from assignkit.structures import Grid, Objects, Scene

Tensors = dict[str, Tensor]

STATE_MODULE = "assignkit"  # the model's submodule that holds the learned state


def get_matcher_options(matcher: Any) -> dict[str, Any]:
    """Return the options of `maxiou` that equal a torchvision `Matcher`."""
    low_quality = "torchvision" if getattr(matcher, "allow_low_quality_matches", False) else None
    high, low = (getattr(matcher, f"{name}_threshold", 0.5) for name in ("high", "low"))
    return {"high": high, "low": low, "low_quality": low_quality}


def create_objects(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> Objects:
    """Return the objects of each image's boxes and labels. As in torchvision, "iscrowd" is not read."""
    return Objects.from_list([{"boxes": b, "labels": c} for b, c in zip(boxes, labels, strict=True)])


class PyramidAdapter(Adapter):
    """A model's first stage. `module` has the `head`, the `anchor_generator` and the `box_coder`."""

    def __init__(self, model: nn.Module, module: Any, *, has_points: bool = False) -> None:
        super().__init__(model, Attachment({}))
        self._module, self._has_points = module, has_points
        self._grids, self._cell_anchors = GridCache(), torch.empty(0)
        self._layout: Any = None
        self._image_sizes: list[tuple[int, int]] = []

    def install_hooks(self) -> None:
        super().install_hooks()
        self.patches.add_hook(self._module.anchor_generator.register_forward_pre_hook, self.record_layout)
        if self.handle.loss.method.transform is not None:
            self.patches.add_hook(self._module.head.register_forward_pre_hook, self._transform_features)
        if losses := {name: stage.loss for name, stage in self.handle.stages.items() if stage.optimizer}:
            state = nn.ModuleDict(losses).to(next(self.model.parameters()).device)
            state.register_load_state_dict_pre_hook(_fill_missing_state)
            self.model.add_module(STATE_MODULE, state)

    def remove_hooks(self) -> None:
        super().remove_hooks()
        self.model._modules.pop(STATE_MODULE, None)

    def record_layout(self, generator: nn.Module, args: Any) -> None:
        """A forward pre-hook of the anchor generator, which receives the image sizes and the feature shapes."""
        images, levels = args[:2]
        self._layout = tuple(images.tensors.shape[-2:]), tuple(tuple(level.shape[-2:]) for level in levels)
        self._image_sizes = images.image_sizes
        for stage in self.handle.stages.values() if self.model.training else ():
            stage.assignment = None  # frees the previous step's predictions

    def _transform_features(self, head: nn.Module, args: Any) -> Any:
        stage = self.handle.first_stage
        return (stage.transform_features(args[0], self.handle.progress),) if self._module.training else None

    def _find_generator_change(self) -> str | None:
        generator = self._module.anchor_generator
        change = find_hook_change(generator, "forward", "image_list feature_maps", AnchorGenerator)
        return change or find_hook_change(generator, "grid_anchors", "grid_sizes strides", AnchorGenerator)

    def _create_probe(self, num_classes: int) -> tuple[list[Tensors], list[Tensor], list[Tensor]]:
        """Return the targets, anchors and empty feature maps of a test batch, and record its layout."""
        objects, (height, width) = create_probe_objects(num_classes, 0.5), (side // 2 for side in PROBE_SIZE)
        columns = zip(objects.boxes.split(objects.counts), objects.labels.split(objects.counts), strict=True)
        strides = [8 << level for level in range(len(self._module.anchor_generator.sizes))]
        levels = [torch.empty(2, 0, -(-height // stride), -(-width // stride)) for stride in strides]
        args = ImageList(torch.empty(2, 0, height, width), [(height, width)] * 2), levels
        self.record_layout(self._module.anchor_generator, args)
        return [{"boxes": b, "labels": c} for b, c in columns], self._module.anchor_generator(*args), levels

    def _create_scene(self, targets: list[Tensors]) -> Scene:
        """Return the scene of the anchor generator's last call, without predictions."""
        ((height, width), shapes), cells = self._layout, self._module.anchor_generator.cell_anchors
        if cells[0] is not self._cell_anchors:  # They were moved or cast.
            self._grids, self._cell_anchors = GridCache(), cells[0]
        strides, anchors = [(height // h, width // w) for h, w in shapes], None if self._has_points else cells
        grid = self._grids.get(self._layout, lambda: Grid(shapes, strides, 0.0, anchors, cells[0].device))
        objects = create_objects(*([image[key] for image in targets] for key in ("boxes", "labels")))
        return Scene(objects, grid, None, torch.tensor(self._image_sizes), progress=self.handle.progress)

    def _decode_boxes(self, deltas: Tensor, grid: Grid) -> Tensor:
        """Return (B, N, 4) float32 boxes. torchvision's coders would round the anchors to the deltas' dtype."""
        if not self._has_points:
            return decode_boxes(grid.boxes, deltas, [1 / weight for weight in self._module.box_coder.weights])
        cells = torch.cat(self._module.anchor_generator.cell_anchors).to(grid.device, torch.float32)
        distances = deltas.float() * (cells[:, 2:] - cells[:, :2]).repeat(1, 2)[grid.level]
        return torch.cat([grid.points - distances[..., :2], grid.points + distances[..., 2:]], -1)


def _fill_missing_state(state: nn.Module, loaded: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Weights that were saved without the method still load, and leave its state unchanged."""
    if not any(key.startswith(prefix) for key in loaded):
        loaded.update(state.state_dict(prefix=prefix))
