"""Installs `Criterion` in a bare network, such as a `DetectionModel`."""

from copy import copy, deepcopy
from typing import Any, Self

from torch import nn

from assignkit.adapters.attachment import Attachment
from assignkit.adapters.patching import ADAPTER_ATTRIBUTE, Adapter
from assignkit.adapters.ultralytics.criterion import Criterion
from assignkit.errors import InputError
from assignkit.structures.compile_utils import run_eagerly

OVERRIDES = "init_criterion", "loss", "__getstate__", "__deepcopy__"


class NetworkAdapter(Adapter):
    """Wraps every criterion that the network has or builds. `options` are the arguments of `Criterion`.

    A deep copy of the network stays attached. A pickle is the plain network, which loads without assignkit.
    """

    def __init__(self, model: Any, handle: Attachment, options: dict[str, Any]) -> None:
        super().__init__(model, handle)
        self.options = options

    def verify_loss(self) -> Self:
        """Verify a temporary criterion. The final criterion is built on first use, once device and gains are set."""
        self._create_criterion(self._unwrap_criterion()).restore_native()
        return self

    def install_hooks(self) -> None:
        super().install_hooks()
        methods = self._create_criterion, self._compute_loss, self._get_plain_state, self._copy_attached
        for name, method in zip(OVERRIDES, methods, strict=True):
            self.patches.set_attribute(self.model, name, method)
        if getattr(self.model, "criterion", None) is not None:
            self.wrap_criterion()

    def remove_hooks(self) -> None:
        super().remove_hooks()
        self._unwrap_criterion()

    def _unwrap_criterion(self) -> Any:
        if isinstance(criterion := getattr(self.model, "criterion", None), Criterion):
            self.model.criterion = criterion.restore_native()
        return getattr(self.model, "criterion", None)

    def _create_criterion(self, native: Any = None) -> Criterion:
        return Criterion(self.model, native=native, handle=self.handle, **self.options)

    @run_eagerly
    def wrap_criterion(self) -> Criterion:
        """Return the network's `Criterion`. It wraps any existing native criterion, which holds YOLO26's schedule."""
        criterion = getattr(self.model, "criterion", None)
        if not isinstance(criterion, Criterion) or criterion.handle is not self.handle:
            criterion = self._create_criterion(self._unwrap_criterion())
            self.model._modules.pop("criterion", None)
            self.model.criterion = criterion
        return criterion

    def _compute_loss(self, batch: dict[str, Any], preds: Any = None, **kwargs: Any) -> Any:
        criterion, model, stage = self.wrap_criterion(), self.model, self.handle.first_stage
        if "img" in batch:
            criterion.image_size = tuple(batch["img"].shape[2:])
        if stage.loss.method.transform is None or not model.training:
            return type(model).loss(model, batch, preds, **kwargs)
        if preds is not None:
            raise InputError(f"{stage.name} transforms the features: call model(batch), without predictions.")

        def transform_features(head: nn.Module, args: Any) -> Any:
            return (stage.transform_features(args[0], self.handle.progress),)

        with model.model[-1].register_forward_pre_hook(transform_features):
            return type(model).loss(model, batch, **kwargs)

    def _get_plain_state(self) -> dict[str, Any]:
        excluded = *OVERRIDES, ADAPTER_ATTRIBUTE, "criterion"
        return {name: x for name, x in nn.Module.__getstate__(self.model).items() if name not in excluded}

    def _copy_attached(self, memo: dict[int, Any]) -> Any:
        copied = memo[id(self.model)] = copy(self.model)
        copied.__setstate__(deepcopy(nn.Module.__getstate__(self.model), memo))
        return copied
