import pytest

from assignkit.analysis.experiment_spec import read_entries, set_method_option
from assignkit.errors import InputError


def test_commas_separate_entries_but_not_options_or_lists():
    text = "atss, autoassign:prior=fixed,temperature=1e+3,fcos+network.strides=[4,8]+size=64:96,maxiou+swn:clamp=1"
    assert list(read_entries([text, "atss"]).items()) == [
        ("atss", {"method": "atss"}),
        ("autoassign:prior=fixed,temperature=1e+3", {"method": "autoassign:prior=fixed,temperature=1e+3"}),
        (
            "fcos+network.strides=[4,8]+size=64:96",
            {"method": "fcos", "network.strides": [4, 8], "size": "64:96"},
        ),
        ("maxiou+swn:clamp=1", {"method": "maxiou", "weighting": "swn:clamp=1"}),
        ("atss #2", {"method": "atss"}),
    ]


def test_mapping_gives_entries_custom_names():
    entries = read_entries({"a": "atss+size=64", "b": {"method": "fcos", "optim": {"lr": 0.1}}})
    assert entries == {"a": {"method": "atss", "size": 64}, "b": {"method": "fcos", "optim.lr": 0.1}}


@pytest.mark.parametrize(("text", "message"), [(" , ", "No method"), ("atss+siz=3", "Did you mean 'size'")])
def test_invalid_entries_raise(text, message):
    with pytest.raises(InputError, match=message):
        read_entries(text)


def test_yolo_settings_pass_through():
    (entry,) = read_entries("native+yolo.lr0=1e-3+yolo.optimizer=SGD+yolo.cos_lr=True").values()
    assert entry == {"method": "native", "yolo.lr0": 0.001, "yolo.optimizer": "SGD", "yolo.cos_lr": True}


@pytest.mark.parametrize(
    ("method", "expected"),
    [("atss", "atss:k=4"), ("atss:k=1", "atss:k=4"), ("atss:k=1,topk=2", "atss:topk=2,k=4")],
)
def test_set_method_option_replaces_an_earlier_value(method, expected):
    assert set_method_option(method, "k", 4) == expected
