"""The class and box heads.

Between layers, a box is the logit of its (cx, cy, w, h) normalized by the image size. A head adds an offset to it.
"""

import math

import torch
from torch import Tensor, nn

_CLASS_PRIOR = 0.01


def create_class_layer(width: int, outputs: int, prior: float = _CLASS_PRIOR) -> nn.Linear:
    """Return a linear layer whose initial sigmoid outputs are near `prior`."""
    layer = nn.Linear(width, outputs)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.bias, math.log(prior / (1 - prior)))
    return layer


def create_box_layers(width: int) -> nn.Sequential:
    """Return a three-layer MLP from `width` to 4 channels, whose initial output is 0."""
    last = nn.Linear(width, 4)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), last)


def compute_inverse_sigmoid(values: Tensor) -> Tensor:
    """Return the logits of `values` from 0 to 1, which are clamped to keep the result finite."""
    values = values.clamp(1e-5, 1 - 1e-5)
    return (values / (1 - values)).log()


def decode_box_logits(boxes: Tensor, extent: Tensor) -> Tensor:
    """Return (B, N, 4) pixel xyxy, from box logits and the (B, 1, 2) widths and heights of the images."""
    center, size = boxes.sigmoid().chunk(2, 2)
    return torch.cat([(center - size / 2) * extent, (center + size / 2) * extent], 2)


class Heads(nn.Module):
    """The head of each stage. A shared head is registered once, so that the weights and their EMA hold one copy.

    Args:
        outputs: The number of logits at each stage.
        shared: Stages share their box layers, and their class layer too if their numbers of logits are equal.
        softmax: The last logit means "no object".
    """

    def __init__(self, width: int, outputs: list[int], *, shared: bool, softmax: bool) -> None:
        super().__init__()
        sizes = list(dict.fromkeys(outputs)) if shared else outputs
        self._layer_indices = [
            (sizes.index(n), 0) if shared else (stage, stage) for stage, n in enumerate(outputs)
        ]
        self.classes = nn.ModuleList(
            create_class_layer(width, n, 0.5 if softmax else _CLASS_PRIOR) for n in sizes
        )
        self.boxes = nn.ModuleList(create_box_layers(width) for _ in range(1 if shared else len(outputs)))

    @property
    def output_layers(self) -> list[nn.Module]:
        """The last linear layer of each head."""
        return [*self.classes, *(list(layers.children())[-1] for layers in self.boxes)]

    def forward(self, stage: int, features: Tensor, reference: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the (B, Q, C) class logits and (B, Q, 4) float32 box logits of (B, Q, width) `features`."""
        class_index, box_index = self._layer_indices[stage]
        offset = self.boxes[box_index](features).float()
        return self.classes[class_index](features), offset if reference is None else reference + offset
