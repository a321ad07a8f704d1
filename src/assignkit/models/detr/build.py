"""The transformer models by name, and the validation of their settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec

import msgspec

from assignkit.errors import InputError
from assignkit.methods import create_method
from assignkit.methods.hungarian import Hungarian
from assignkit.models.detector import Detector
from assignkit.models.detr.config import DetrConfig
from assignkit.models.detr.model import Detr
from assignkit.models.detr.pretrained import load_checkpoint
from assignkit.models.model_spec import ModelSpec
from assignkit.structures import Method

_FIXED_REFERENCES = ("grid", "center", "border")


@dataclass(frozen=True, kw_only=True)
class _ModelFactory:
    """Builds one model. `queries` and `references` list its supported sources, with the default first."""

    deformable: bool
    queries: tuple[str, ...]
    references: tuple[str, ...]

    def __call__(self, spec: ModelSpec) -> Detector:
        config, network = self._resolve_config(spec.detr), spec.network
        _check_method(spec.method)
        if network.channels % 4 or network.channels % config.heads:
            raise InputError(
                f"network.channels must be a multiple of 4 and of detr.heads ({config.heads}), "
                f"got {network.channels}."
            )
        dense = _create_dense_method(config, spec.method) if "dense" in self.references else None
        if find_spec("transformers") is None:
            raise InputError(
                "The DETR models need transformers. In assignkit's source directory, run: pip install '.[detr]'"
            )
        from assignkit.models.detr.transformer import DeformableTransformer, GlobalTransformer

        spec = replace(spec, detr=config)
        transformer = (DeformableTransformer if self.deformable else GlobalTransformer)(network, config)
        model = Detr(spec, transformer, softmax=not self.deformable, dense=dense)
        if config.weights is not None and spec.download:
            load_checkpoint(config.weights, model, spec)
        return model

    def _resolve_config(self, config: DetrConfig) -> DetrConfig:
        """Return the validated `config`, with the model's default in place of each source that is None."""
        sources = {}
        for name, supported in [("query_source", self.queries), ("reference_source", self.references)]:
            sources[name] = getattr(config, name) or supported[0]
            if sources[name] not in supported:
                raise InputError(
                    f"This model does not support detr.{name}={sources[name]}. Expected one of: {', '.join(supported)}."
                )
        if sources == {"query_source": "zero", "reference_source": "center"}:
            raise InputError(
                "With detr.query_source=zero and detr.reference_source=center, all queries are identical."
            )
        if "dense" not in self.references and (config.class_agnostic or config.dense_method):
            raise InputError(
                "detr.class_agnostic and detr.dense_method require a dense stage: use --model efficient-detr."
            )
        if self.deformable and config.weights is not None:
            raise InputError("detr.weights requires --model detr.")
        return msgspec.structs.replace(config, **sources)


def _check_method(method: Method) -> None:
    """Raise unless `method` is one-to-one, which a decoder needs to avoid duplicates without NMS."""
    assigner = method.assigner
    if not isinstance(assigner, Hungarian) or assigner.repeat * assigner.groups > 1:
        raise InputError(
            f"A DETR's queries need a one-to-one matching, but method={method.name} assigns several to an object. "
            "Use --method hungarian, without repeat or groups. "
            "The dense stage of efficient-detr takes any method: --set detr.dense_method=NAME."
        )


def _create_dense_method(config: DetrConfig, method: Method) -> Method:
    try:
        return method if config.dense_method is None else create_method(config.dense_method)
    except InputError as error:
        raise InputError(f"detr.dense_method: {error}") from None


MODELS: dict[str, Callable[[ModelSpec], Detector]] = {
    "detr": _ModelFactory(
        deformable=False, queries=("learned", "zero"), references=(*_FIXED_REFERENCES, "learned", "none")
    ),
    "deformable-detr": _ModelFactory(
        deformable=True, queries=("learned", "zero"), references=("learned", *_FIXED_REFERENCES)
    ),
    "efficient-detr": _ModelFactory(
        deformable=True,
        queries=("dense", "learned", "zero"),
        references=("dense", "learned", *_FIXED_REFERENCES),
    ),
}
