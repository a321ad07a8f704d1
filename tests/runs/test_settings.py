import pytest

from assignkit.errors import InputError
from assignkit.runs.settings import merge_settings, parse_overrides
from assignkit.training.defaults import resolve_config


def resolve_overrides(*overrides):
    return resolve_config(parse_overrides(overrides))


def test_flags_override_file_and_file_overrides_preset(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text(
        "\ufeffpreset: paper\nseed: 3\nsize: 32:48\noptim:\n  lr: 1e-4\n  momentum: 0.8\n", "utf-8"
    )
    config = resolve_config(merge_settings(file, {"optim": {"momentum": 0.5}, "backbone": "resnet18"}))
    assert (config.optim.name, config.optim.lr, config.optim.momentum) == ("sgd", 1e-4, 0.5)
    assert (config.seed, config.size, config.network.backbone) == (3, (32, 48), "resnet18")


@pytest.mark.parametrize("model", ["fcos", "retinanet"])
def test_paper_presets_are_resnet50_1x(model):
    config = resolve_overrides("preset=paper", f"model={model}")
    assert (config.size, config.max_size, config.epochs, config.batch_size) == ((800, 800), 1333, 12, 16)
    assert config.network.backbone.startswith("resnet50") and config.network.strides == (8, 16, 32, 64, 128)
    assert (config.optim.lr, config.optim.weight_decay, config.optim.schedule) == (0.01, 1e-4, "steps")


@pytest.mark.parametrize("model", ["fcos", "retinanet"])
def test_model_sizes_differ_in_backbone_and_width(model):
    networks = [
        resolve_overrides(f"preset={size}", f"model={model}").network for size in ("small", "medium", "large")
    ]
    assert networks[0] == resolve_overrides(f"model={model}").network
    assert len({network.backbone for network in networks}) == 3
    assert networks[0].channels < networks[1].channels < networks[2].channels
    assert {network.shared_tower for network in networks} == {model == "fcos"}


def test_minutes_remove_default_epochs_but_not_explicit_ones():
    assert resolve_overrides("minutes=5", "preset=paper").epochs is None
    assert resolve_overrides("minutes=5", "epochs=3").epochs == 3


@pytest.mark.parametrize(
    ("size", "max_side", "coarsest_stride"), [("320", 320, 32), ("640", 640, 64), ("480:960", 960, 128)]
)
def test_larger_inputs_get_coarser_levels(size, max_side, coarsest_stride):
    config = resolve_overrides(f"size={size}")
    assert (config.inference_size, config.network.strides[-1]) == (max_side, coarsest_stride)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Did you mean 'optim.lr'"),
        ("epoch=1", "Did you mean 'epochs'"),
        ("out=x", "Unknown setting 'out'"),
        ("optim.lr=fast", "Invalid value 'fast' for optim.lr"),
        ("optim.lr=.nan", "Invalid value nan for optim.lr"),
        ("epochs=0", "Invalid value 0 for epochs"),
        ("epochs=null", "needs a budget"),
        ("size=big", "such as 480:960"),
        ("size=960:480", "ascending range"),
        ("network.strides=[8,32]", "twice the one before"),
        ("network.strides=[8,", "not valid YAML"),
        ("method=autoasign", "Did you mean 'autoassign'"),
        ("model=retina", "Did you mean 'retinanet'"),
        ("preset=papers", "Did you mean 'paper'"),
        ("seed", "Expected key=value"),
    ],
)
def test_invalid_setting_is_named_in_error(override, message):
    with pytest.raises(InputError, match=message):
        resolve_overrides(override)


def test_invalid_file_is_named_in_error(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read the config file .*c\.yaml"):
        merge_settings(tmp_path / "c.yaml", {})
    (tmp_path / "c.yaml").write_text("- 1")
    with pytest.raises(InputError, match=r"c\.yaml must contain settings"):
        merge_settings(tmp_path / "c.yaml", {})


def test_yaml_alias_is_accepted_unless_recursive(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("size: &sides [64, 128]\nepochs: &n 3\nbatch_size: *n\n")
    assert merge_settings(file, {})["batch_size"] == 3
    file.write_text("optim: &a {b: *a}")
    with pytest.raises(InputError, match="alias"):
        merge_settings(file, {})
