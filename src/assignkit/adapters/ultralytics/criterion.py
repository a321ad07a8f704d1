"""The criterion of an Ultralytics network, with a method in each of its branches."""

from copy import copy
from typing import Any

from torch import Tensor
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks

from assignkit.adapters import verification
from assignkit.adapters.attachment import Attachment
from assignkit.adapters.compatibility import AttachOptions, create_stage
from assignkit.adapters.patching import PatchSet
from assignkit.adapters.stage import Stage
from assignkit.adapters.ultralytics.probe import create_probe
from assignkit.adapters.ultralytics.rtdetr import RTDETRBranch
from assignkit.adapters.ultralytics.yolo import YOLOBranch
from assignkit.adapters.verification import PROBE_SIZE
from assignkit.errors import InputError

UNSUPPORTED_MODELS = tasks.WorldModel, tasks.YOLOEModel, tasks.DepthModel


class Criterion:
    """A verified replacement for a network's criterion: `network.criterion = Criterion(network, "simota")`.

    Args:
        model: The network, such as a `DetectionModel`, on its training device.
        method, options: As for `attach`.
        native: The framework's criterion, which is patched in place. None: the network builds a criterion.
        handle: The handle that `attach` shares between criteria. None: create a new handle.

    Attributes:
        image_size: (H, W), to which RT-DETR's recorded scenes are scaled. Other attributes are those of `native`.
    """

    __slots__ = ("_branches", "_patches", "handle", "image_size", "model", "native")

    def __init__(
        self, model: Any, method: str | None = None, *, native: Any = None, handle: Any = None, **options: Any
    ) -> None:
        if not isinstance(model, tasks.DetectionModel) or isinstance(model, UNSUPPORTED_MODELS):
            raise InputError(
                f"Ultralytics' {type(model).__name__} is not supported. Expected a PyTorch detector with "
                "fixed classes: YOLO for detection, segmentation, pose or oriented boxes, or RT-DETR."
            )
        self.model, self.image_size, self._patches = copy(model), PROBE_SIZE, PatchSet()
        if isinstance(getattr(model, "args", {}), dict):  # Only a trainer sets the loss gains.
            self.model.args = get_cfg()
        with verification.isolate_probe(next(model.parameters()).device):
            self.native = native or type(model).init_criterion(self.model)
            vars(self.model).update(criterion=self.native, training=False)
            try:
                self._verify_branches(AttachOptions.parse(method, options), handle)
            except BaseException:
                self.restore_native()
                raise
        self.model = model

    def _verify_branches(self, requested: AttachOptions, shared: Attachment | None) -> None:
        """Compare the native loss with its replacement, then install and try the requested methods."""
        self._branches: dict[str, YOLOBranch | RTDETRBranch] = {}
        if isinstance(self.model, tasks.RTDETRDetectionModel):
            self._branches["decoder"] = RTDETRBranch(self, self.native)
        else:
            for name in ["one2many", "one2one"][: 1 + hasattr(self.native, "one2one")]:
                self._branches[name] = YOLOBranch(self, getattr(self.native, name, self.native), name)
        options = dict(zip(self._branches, requested.split("one2one"), strict=False))
        if len(options) == 1 and "one2one" in requested.options:
            raise InputError("one2one names the method of a second head, which this model does not have.")
        heads = {name: branch.get_head_spec(shared is not None) for name, branch in self._branches.items()}
        batch, outputs, inputs = create_probe(self.model, has_two_heads=len(heads) == 2)

        def compute_loss() -> dict[str, Tensor]:
            total, terms = type(self.model).loss(self.model, batch, (None, outputs))
            return {"the total": total, **terms}

        def compute_replacement() -> dict[str, Tensor]:
            self._install_branches(is_equal=True)
            return compute_loss()

        change = next(filter(None, (branch.find_hook_change() for branch in self._branches.values())), None)
        is_comparable = change is None and all(branch.is_comparable for branch in self._branches.values())
        self.handle = self._create_handle({name: create_stage(head) for name, head in heads.items()})
        losses = compute_loss, compute_replacement
        difference = verification.find_difference(*losses, *inputs) if is_comparable else None

        self.handle = self._create_handle({name: create_stage(heads[name], options[name]) for name in heads})
        self.handle.has_warned = shared is not None and shared.has_warned
        for name in heads:
            reason = change if options[name].method else change or difference
            verification.handle_change(self.handle, "ultralytics", reason, name)
        self._install_branches(is_equal=is_comparable and difference is None)
        verification.try_stages(self.handle, "ultralytics", compute_loss, *heads)
        if shared is not None:
            self.handle = shared.update_from(self.handle)

    def _create_handle(self, stages: dict[str, Stage]) -> Attachment:
        for name, stage in stages.items():
            stage.is_observer = stage.name is None and self._branches[name].keeps_assigner
        return Attachment(stages)

    def _install_branches(self, is_equal: bool) -> None:
        self._patches.revert_all()
        for branch in self._branches.values():
            branch.install_hooks(self._patches, is_equal)

    def restore_native(self) -> Any:
        """Revert the patches, and return the framework's criterion."""
        self._patches.revert_all()
        return self.native

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.native(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.native, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self.native, name, value)
