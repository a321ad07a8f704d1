"""Resolving entries to configs that are equal in everything that an entry does not set itself."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from assignkit.analysis.compare.ablations import ABLATIONS
from assignkit.analysis.compare.yolo_config import YoloConfig, create_yolo_config, is_yolo_model
from assignkit.analysis.experiment_spec import YOLO_PREFIX, Methods, read_entries
from assignkit.data import Split
from assignkit.errors import InputError, create_unknown_name_error
from assignkit.inference.frameworks.base import NATIVE
from assignkit.inference.loading import import_framework
from assignkit.methods import create_assigner
from assignkit.options import parse_name_and_options
from assignkit.runs.config import Config
from assignkit.training.auto_config import resolve_for_split
from assignkit.training.defaults import resolve_config

type EntryConfig = Config | YoloConfig
type Entries = Mapping[str, dict[str, Any]]

_RECIPE_KEYS = {"method", "weighting", "model", "preset"}
_UNLIMITED_STEPS = 10**9  # for runs that only the time budget limits
_UNIVERSAL_MODEL = "fcos"  # It takes every method, with that method's own points or anchors.


def list_entries(methods: Methods | None, ablation: str | None) -> dict[str, dict[str, Any]]:
    """Return the settings of the rows of `ablation` and of `methods`, by name."""
    if ablation is None:
        return read_entries(methods or ())
    if ablation not in ABLATIONS:
        raise create_unknown_name_error("ablation", ablation, ABLATIONS)
    return read_entries(ABLATIONS[ablation]) | (read_entries(methods) if methods else {})


def resolve_entries(
    entries: Entries, shared: dict[str, Any], split: Split | None, *, has_time_budget: bool
) -> tuple[dict[str, EntryConfig], list[str]]:
    """Return each entry's config, and a note on each setting that was chosen for the objects of `split`.

    What `train` would choose for the first entry's model applies to all, because the models' presets differ.
    A setting that every entry specifies is not chosen automatically.
    """
    if keys := shared.keys() & {"method", "eval_every"}:
        raise InputError(
            f"compare sets {min(keys)} itself. It takes --methods, and validates each run at its end."
        )
    is_yolo = [is_yolo_model((shared | entry).get("model")) for entry in entries.values()]
    if all(is_yolo):
        return _resolve_yolo_entries(entries, shared), []
    if any(is_yolo) or any(
        key.startswith(YOLO_PREFIX) for entry in (shared, *entries.values()) for key in entry
    ):
        raise InputError(
            "With a YOLO model or a yolo.* setting, every entry needs a YOLO model. Give it with --model."
        )
    entries = _share_model(entries, shared)
    first_name, first = next(iter(entries.items()))
    explicit_keys = {
        key for key in ("size", "network.strides") if all(key in entry for entry in entries.values())
    }
    recipe = shared | {key: first[key] for key in first.keys() & (_RECIPE_KEYS | explicit_keys)}
    default = _resolve_entry(first_name, recipe)
    chosen, notes = (default, []) if split is None else resolve_for_split(recipe, split)
    default_stride, chosen_stride = default.network.strides[0], chosen.network.strides[0]
    common = {key: getattr(chosen, key) for key in ("size", "max_size", "batch_size", "epochs", "steps")}
    common |= {"network.backbone": chosen.network.backbone, "eval_every": 0}
    if has_time_budget and not (shared.get("epochs") or shared.get("steps")):
        common |= {"epochs": None, "steps": _UNLIMITED_STEPS, "minutes": None}
    configs: dict[str, EntryConfig] = {}
    for name, entry in entries.items():
        budget = {"epochs": None, "steps": None} if entry.keys() & {"epochs", "steps"} else {}
        settings = shared | common | budget | entry
        strides = _resolve_entry(name, settings).network.strides
        finer = (
            {"network.strides": (chosen_stride, *strides)}
            if chosen_stride < default_stride == strides[0]
            else {}
        )
        configs[name] = config = _resolve_entry(name, settings | finer | entry)
        if config.minutes is not None:
            raise InputError(
                "Runs are compared at equal steps, so none can have its own minutes. "
                "Give --minutes for all of them together, or --epochs."
            )
    return configs, notes


def _share_model(entries: Entries, shared: dict[str, Any]) -> Entries:
    """If the entries without a `model` have different default models, use `_UNIVERSAL_MODEL` where it is valid."""
    names = [name for name, entry in entries.items() if "model" not in shared | entry]
    configs = {name: _resolve_entry(name, shared | entries[name]) for name in names}
    if len({config.model for config in configs.values()}) < 2:
        return entries
    changed = dict(entries)
    for name in names:
        with suppress(InputError):
            if configs[name].preset != "paper":  # A published recipe includes its model.
                resolve_config(shared | entries[name] | {"model": _UNIVERSAL_MODEL})
                changed[name] = entries[name] | {"model": _UNIVERSAL_MODEL}
    return changed


def _resolve_yolo_entries(entries: Entries, shared: dict[str, Any]) -> dict[str, EntryConfig]:
    import_framework("ultralytics")
    from assignkit.analysis.compare.yolo_training import check_config, read_model_settings

    models = dict.fromkeys((shared | entry)["model"] for entry in entries.values())
    defaults = {model: read_model_settings(model) for model in models}  # This also validates each file.
    default_size = next(iter(defaults.values()))["size"]
    configs: dict[str, EntryConfig] = {}
    for name, entry in entries.items():
        with _prefix_errors(name):
            model_settings = defaults[(shared | entry)["model"]]
            configs[name] = config = create_yolo_config(
                shared | entry, model_settings | {"size": default_size}
            )
            if config.oriented != model_settings["oriented"]:
                raise InputError(
                    f"{config.model} decides the kind of box, so oriented cannot be {config.oriented}."
                )
            check_config(config)
            method, options = parse_name_and_options(config.method)
            options.pop("loss", None)  # An argument of `attach`, not of the assigner.
            if method != NATIVE:
                assigner = create_assigner(method, **options)
                if config.oriented and not assigner.supports_oriented:
                    raise InputError(f"{method} takes only upright boxes, and {config.model} is oriented.")
    return configs


def _resolve_entry(name: str, settings: dict[str, Any]) -> Config:
    with _prefix_errors(name):
        return resolve_config(settings)


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the entry {name!r}: {error}") from None
