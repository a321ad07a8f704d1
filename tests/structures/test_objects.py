import pickle

import pytest
import torch
from hypothesis import given

import assignkit as ak
from assignkit.structures.compile_utils import resolve_handle
from tests.scenes import make_scene, with_ignore_regions
from tests.strategies import quick_settings, scenes

BOX = torch.tensor([[0.0, 0, 8, 8]])
ZERO = torch.tensor([0])


def test_from_list_reads_torchvision_targets():
    empty = {"boxes": torch.zeros(0, 4), "labels": torch.tensor([])}
    boxes = torch.tensor([[0, 0, 8, 8], [1, 1, 1, 9], [0, 0, 30, 30]])
    objects = ak.Objects.from_list(
        [empty, {"boxes": boxes, "labels": torch.tensor([2, 1, 0]), "iscrowd": torch.tensor([0, 0, 1])}]
    )
    assert (objects.image.tolist(), objects.counts, objects.num_flat) == ([1, 1, 1], [0, 1], 1)
    assert (objects.assignable_rows.tolist(), objects.ignore_rows.tolist()) == ([0], [2])
    assert len(ak.Objects.from_list([empty | {"boxes": torch.tensor([])}])) == 0
    assert len(ak.Objects.from_list([{"boxes": torch.tensor([])}])) == 0


@quick_settings
@given(scenes())
def test_padding_preserves_objects_and_ignore_regions(scene):
    objects = with_ignore_regions(scene).objects
    padded = objects.pad(objects.get_capacity(scene.priors))
    for is_region in (False, True):
        actual = padded.boxes[padded.valid_mask & (padded.ignore == is_region)]
        assert torch.equal(actual, objects.boxes[objects.ignore == is_region])
    assert padded.offsets.diff().tolist() == objects.counts


def test_padded_objects_have_their_own_handle_after_each_kind_of_copy():
    objects = make_scene().objects
    padded = objects.pad(objects.get_capacity())
    copies = [
        padded.to("meta"),
        pickle.loads(pickle.dumps(padded)),
        objects.pad(padded.capacity).copy_(padded),
    ]
    assert all(resolve_handle(x.handle) is x for x in (padded, *copies))


@pytest.mark.parametrize(
    ("create_objects", "message"),
    [
        (lambda: ak.Objects([[0, 0, 1, 1]], ZERO, ZERO, 1), "must be a tensor"),
        (lambda: ak.Objects(BOX, ZERO.float(), ZERO, 1), "integer dtype"),
        (lambda: ak.Objects(BOX * torch.nan, ZERO, ZERO, 1), "not finite"),
        (lambda: ak.Objects(BOX, ZERO - 1, ZERO, 1), "label -1"),
        (lambda: ak.Objects(BOX, ZERO, ZERO + 2, 2), "range 0 to 1"),
        (lambda: ak.Objects(BOX, ZERO, ZERO, None), "batch_size must be a positive integer"),
        (lambda: ak.Objects.from_list([BOX]), "one mapping for each image"),
    ],
)
def test_invalid_objects_raise(create_objects, message):
    with pytest.raises(ak.InputError, match=message):
        create_objects()
