"""What is timed: each method's call, its peer's call, and the memory-bandwidth bound."""

from dataclasses import dataclass, field
from functools import partial

import torch

import assignkit as ak
from benchmarks.batches import EXTREMES, STANDARD, make_batches, orient_batch

# The peer whose priors and predictions a plain dense version is given.
INPUTS_OF = {"dense.nwd": "mmdet.maxiou"} | dict.fromkeys(
    ["dense.ota", "dense.dw", "dense.rfla", "dense.poto", "dense.dsla"], "mmdet.dsla"
)
INPUTS_OF |= dict.fromkeys(["ultralytics.rotated", "dense.simota", "dense.autoassign"], "ultralytics.tal")


def create_rotated_tal_call(batch):
    """Return the call of Ultralytics' rotated assigner, on the inputs that its loss passes."""
    from ultralytics.utils.tal import RotatedTaskAlignedAssigner

    assigner = RotatedTaskAlignedAssigner(10, batch.classes, 0.5, 6.0, list(batch.layout.strides))
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    boxes = pad([boxes for boxes, _ in batch.per_image()])
    labels = pad([labels[:, None].float() for _, labels in batch.per_image()])
    targets = batch.layout.points, labels, boxes, (boxes[..., 2:3] > 0).float(), batch.layout.anchor_strides
    return lambda: assigner(batch.logits.sigmoid(), batch.pred_boxes, *targets)


@dataclass(frozen=True)
class Case:
    method: str
    peer: str
    options: dict = field(default_factory=dict)
    offset: float | None = None  # None: the peer's anchors
    loss: bool = False
    too_big: tuple[str, ...] = ()  # workloads on which the peer exceeds 9 GB
    progress: float | None = None
    is_oriented: bool = False

    def supports(self, workload):
        return workload in EXTREMES or workload.startswith("detr") == (self.method == "hungarian")

    def create_batches(self, workload, shared, seed, device):
        from peers import PEERS

        batches = make_batches(PEERS[INPUTS_OF.get(self.peer, self.peer)], workload, shared, seed, device)
        return [orient_batch(batch, seed) for batch in batches] if self.is_oriented else batches

    def create_copy_call(self, batches):
        """Return a call that copies all predictions for a loss, and `matched` for an assigner."""
        scenes = [self.create_scene(batch) for batch in batches]
        if self.loss:
            tensors = [x for batch in batches for x in (batch.logits, batch.pred_boxes, batch.objectness)]
        else:
            tensors = [scene.objects.labels.new_zeros(scene.shape) for scene in scenes]
        return lambda: [tensor.clone() for tensor in tensors]

    def create_own_call(self, batches, device=None):
        """Return our call on prebuilt scenes: assignment with the dense `matched`, or the loss with backward."""
        scenes = [self.create_scene(batch, device) for batch in batches]
        if not self.loss:
            assigner = ak.create_assigner(self.method, **self.options)
            if len(scenes) > 1:
                scenes = [scene.replace(objects=scenes[0].objects) for scene in scenes]
                return lambda: [assignment.matched for assignment in assigner.layers(scenes)]
            return lambda: assigner(scenes[0]).matched
        (scene,) = scenes
        loss = ak.create_loss(self.method, batches[0].classes, **self.options).to(scene.device)
        leaves = [scene.predictions.logits, scene.predictions.boxes, scene.predictions.objectness]

        def compute_gradients():
            sum(loss(scene).values()).backward()
            for leaf in [*leaves, *loss.parameters()]:
                leaf.grad = None

        return compute_gradients

    def create_peer_call(self, batches):
        """Return the calls that the peers' harness times."""
        if self.peer.startswith("dense."):
            from tests.oracles import ORACLES

            return partial(ORACLES[self.method], self.create_scene(batches[0]))
        if self.is_oriented:
            return create_rotated_tal_call(batches[0])
        from peers import PEERS

        class CapturedError(Exception):
            pass

        def capture_call(call):
            calls.append(call)
            raise CapturedError

        calls = []
        for batch in batches:
            try:
                with batch.gt_boxes.device:
                    PEERS[self.peer].run(batch, capture_call)
            except CapturedError:
                continue
        return lambda: [call() for call in calls]

    def create_scene(self, batch, device=None):
        layout, priors, predictions = batch.layout, None, None
        if layout and self.offset is None:
            priors = ak.Grid.from_anchors(layout.anchors, layout.level_shapes)
        elif layout:
            priors = ak.Grid(layout.level_shapes, layout.strides, self.offset)
        if batch.logits is not None:
            outputs = batch.logits, batch.pred_boxes, batch.objectness
            predictions = ak.Predictions(*(x.detach().to(device).requires_grad_(self.loss) for x in outputs))
        objects = ak.Objects(batch.gt_boxes, batch.gt_labels, batch.gt_image, batch.size).to(
            device or batch.gt_boxes.device
        )
        return ak.Scene(objects, priors, predictions, image_size=batch.image_size, progress=self.progress)


CASES = {
    "autoassign+loss": Case("autoassign", "mmdet.autoassign_loss", offset=0.0, loss=True, too_big=("dense",)),
    "maxiou": Case("maxiou", "mmdet.maxiou", too_big=("dense",)),
    "maxiou:torchvision": Case(
        "maxiou", "torchvision.maxiou", {"low_quality": "torchvision"}, too_big=("dense",)
    ),
    "fcos": Case("fcos", "torchvision.fcos", offset=0.0),
    "atss": Case("atss", "mmdet.atss"),
    "simota": Case("simota", "yolox.simota", offset=0.5, too_big=("dense",)),
    "tal": Case("tal", "ultralytics.tal", offset=0.5),
    "tal:oriented": Case("tal", "ultralytics.rotated", offset=0.5, is_oriented=True),
    "simota:oriented": Case("simota", "dense.simota", offset=0.5, too_big=("dense",), is_oriented=True),
    "dsla:oriented": Case("dsla", "dense.dsla", offset=0.0, too_big=("dense",), is_oriented=True),
    "autoassign:oriented+loss": Case(
        "autoassign", "dense.autoassign", offset=0.5, loss=True, too_big=tuple(STANDARD), is_oriented=True
    ),
    "tood": Case("tood", "mmdet.tal"),
    "dsla": Case("dsla", "mmdet.dsla", offset=0.0, too_big=("lvis", "dense")),
    "ota": Case("ota", "dense.ota", offset=0.0, too_big=("dense",)),
    "hungarian": Case("hungarian", "mmdet.hungarian"),
    "atss+loss": Case("atss", "mmdet.atss_loss", loss=True),
    "fcos+loss": Case("fcos", "mmdet.fcos_loss", offset=0.5, loss=True),
    "paa+loss": Case("paa", "mmdet.paa_loss", {"variant": "mmdet"}, loss=True),
    "mal+loss": Case(
        "mal", "mmdet.freeanchor_loss", loss=True, too_big=("coco", "lvis", "dense"), progress=0.5
    ),
    "dw": Case("dw", "dense.dw", offset=0.5, too_big=("dense",)),
    "nwd": Case("nwd", "dense.nwd", too_big=("dense",)),
    "rfla": Case("rfla", "dense.rfla", offset=0.5, too_big=("dense",)),
    "poto": Case("poto", "dense.poto", offset=0.5, too_big=("dense",)),
    "hungarian:transformers": Case("hungarian", "transformers.deformable"),
    "freeanchor+loss": Case(
        "freeanchor", "mmdet.freeanchor_loss", loss=True, too_big=("coco", "lvis", "dense")
    ),
}
