"""The loss of all stages of a DETR."""

from collections.abc import Mapping

from torch import Tensor

from assignkit.methods import Loss
from assignkit.structures import Scene

DENSE = "dense"


class DetrLoss(Loss):
    """Matches each decoder layer separately, and also the dense stage unless that stage has its own method.

    Its `report` counts the "overfull_images", which have more objects than queries, and their "unmatched_objects".
    """

    def __init__(self, decoder: Loss, dense: Loss | None) -> None:
        super().__init__(decoder.method, decoder.num_classes)
        self.decoder, self.dense = decoder, dense

    @property
    def has_static_shapes(self) -> bool:
        return self.decoder.has_static_shapes and (self.dense is None or self.dense.has_static_shapes)

    def get_stage(self, name: str) -> Loss:
        return self.dense if name == DENSE and self.dense is not None else self.decoder

    def compute_stage_terms(self, scenes: Mapping[str, Scene]) -> dict[str, Tensor]:
        layers = {
            name: scene
            for name, scene in scenes.items()
            if (loss := self.get_stage(name)).method == self.method and loss.num_classes == self.num_classes
        }
        terms = dict(zip(layers, self.decoder.layers(list(layers.values())), strict=True))
        terms |= {name: self.get_stage(name)(scene) for name, scene in scenes.items() if name not in layers}
        excess = _count_excess_objects(list(scenes.values())[-1])
        self.report = {"overfull_images": (excess > 0).sum(), "unmatched_objects": excess.sum()}
        if self.dense is not None:
            self.report |= {f"{DENSE}.{name}": value for name, value in self.dense.report.items()}
        return {
            name if len(scenes) == 1 else f"{stage}.{name}": value
            for stage in scenes
            for name, value in terms[stage].items()
        }


def _count_excess_objects(scene: Scene) -> Tensor:
    """Return (B,) each image's number of objects minus its number of valid queries, at least 0."""
    query_count = scene.shape[1] if scene.valid is None else scene.valid.sum(1)
    return (scene.objects.offsets.diff() - query_count).relu_()
