"""Behavior common to all frameworks: detaching, copying, the handle, schedules and learned state."""

import copy
import os
import pickle
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torchvision
from torch.nn.parallel import DistributedDataParallel

import assignkit as ak
from assignkit.adapters import get_attachment
from tests.adapters.frameworks import (
    assert_same_step,
    compute_losses,
    create_batch,
    create_detr,
    create_torchvision_model,
    create_ultralytics_network,
    run_step,
)

SMALL = create_batch(counts=(4, 2), size=(64, 96))
LEARNED = [{"method": "autoassign"}, {"weighting": "swn"}]
MODELS = {
    "fcos": (create_torchvision_model, {"method": "autoassign"}),
    "faster-rcnn": (create_torchvision_model, {"method": "atss", "weighting": "swn"}),
    "Detr": (create_detr, {"repeat": 2}),
    "yolo11": (create_ultralytics_network, {"method": "simota"}),
}


def describe_hooks(model):
    return [
        (set(vars(m)) - {"criterion"}, len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]


@pytest.mark.parametrize("model_name", MODELS)
def test_attaching_again_replaces_and_detaching_restores(model_name):
    build, options = MODELS[model_name]
    model = build(model_name)
    plain, before = run_step(model, SMALL), describe_hooks(model)
    first = ak.attach(model)
    second = ak.attach(model, **options)
    with pytest.raises(ak.InputError, match="Did you mean 'simota'"):
        ak.attach(model, "simotta")
    assert sum(run_step(model, SMALL)[0].values()) != sum(plain[0].values())
    assert (first.objects, second.objects) == (0, 6) and get_attachment(model) is second
    ak.detach(model)
    ak.detach(model)
    assert describe_hooks(model) == before and get_attachment(model) is None
    assert_same_step(run_step(model, SMALL), plain)


@pytest.mark.parametrize("model_name", list(MODELS)[:3])
def test_copies_are_attached_independently(model_name):
    build, options = MODELS[model_name]
    model = build(model_name)
    plain = run_step(model, SMALL)
    handle = ak.attach(model, **options)
    attached = run_step(model, SMALL)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_step(run_step(copied, SMALL), attached)
        ak.detach(copied)
        assert_same_step(run_step(copied, SMALL), plain)
    assert handle.objects == 6
    assert_same_step(run_step(model, SMALL), attached)


def test_handle_counts_objects_and_options_modify_the_native_method():
    model = create_torchvision_model("fcos")
    boxes = torch.tensor([[9.0, 9, 14, 14], [20, 10, 70, 60]])  # no point lies in the first
    batch = SMALL[0][:1], [{"boxes": boxes, "labels": torch.tensor([1, 2])}]
    handle = ak.attach(model)
    assert handle.scene is handle.assignment is None
    for _ in range(2):
        compute_losses(model, *batch)
    assert handle.assignment.unassigned.tolist() == [True, False]
    assert not handle.scene.predictions.boxes.requires_grad
    assert "2 of 4 objects unassigned" in repr(handle)
    handle.reset()
    assert (handle.objects, handle.unassigned) == (0, 0)
    handle = ak.attach(model, min_positives=1)
    assert sum(compute_losses(model, *batch).values()).isfinite() and (handle.objects, handle.unassigned) == (
        2,
        0,
    )
    expected = {
        "assign/positives": len(handle.assignment.pairs) / 2,
        "assign/unassigned": 0,
        "assign/rescued": 0.5,
    }
    assert handle.first_stage.collect_statistics() == expected
    assert not any(handle.first_stage.collect_statistics().values())


def test_missing_progress_raises_or_warns():
    model = create_torchvision_model("retinanet")
    handle = ak.attach(model, "mal")
    with pytest.raises(ak.InputError, match="set `progress`"):
        compute_losses(model, *SMALL)
    handle.progress = 1.0
    compute_losses(model, *SMALL)
    assert handle.assignment.positives.max() == 1
    ak.attach(model, "tood")
    with pytest.warns(UserWarning, match="without its schedule"):
        compute_losses(model, *SMALL)


def train_model(model, optimizer, batch=SMALL, steps=2):
    for _ in range(steps):
        total = sum(compute_losses(model, *batch).values())
        optimizer.zero_grad()
        total.backward()
        optimizer.step()


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("options", LEARNED)
def test_learned_state_is_trained_and_saved(options, early):
    model = create_torchvision_model("fcos")
    plain, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 1e-4)
    handle = ak.attach(model, **options)
    start = copy.deepcopy(handle.loss.state_dict())
    train_model(model, optimizer if early else torch.optim.SGD(model.parameters(), 1e-4), steps=1)
    moved = max((value - start[name]).abs().max() for name, value in handle.loss.state_dict().items())
    by_adam = early or "weighting" in options  # Adam's first step equals its learning rate.
    assert moved > 0 and (moved == pytest.approx(1e-3, rel=0.01)) == by_adam

    other = create_torchvision_model("fcos")
    again = ak.attach(other, **options)
    other.load_state_dict(plain)
    other.load_state_dict(model.state_dict())
    torch.testing.assert_close(again.loss.state_dict(), handle.loss.state_dict())
    again.load_state_dict(handle.state_dict())
    torch.testing.assert_close(*(h.state_dict()["dense"]["optimizer"]["state"] for h in (again, handle)))


def run_worker(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (directory / "store").as_uri(), timedelta(seconds=60), world_size=2, rank=rank
    )
    states = []
    for options in LEARNED:
        for wrap_first in (False, True):
            model = create_torchvision_model("fcos")
            torch.manual_seed(rank)
            model = DistributedDataParallel(model) if wrap_first else model
            handle = ak.attach(model, **options)
            model = model if wrap_first else DistributedDataParallel(model)
            train_model(
                model, torch.optim.SGD(model.parameters(), 0.01), create_batch(rank, (3 * rank,), (64, 64))
            )
            states.append(handle.loss.state_dict())
    torch.save(states, directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_keep_equal_state(tmp_path):
    mp.set_forkserver_preload([__name__])  # so that the two import torchvision only once
    mp.start_processes(run_worker, (tmp_path,), nprocs=2, start_method="forkserver")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], first[1])
    assert (first[0]["center_prior.sigma"] != 1).any()


def test_unsupported_input_raises(monkeypatch):
    model = create_torchvision_model("fcos")
    for target, options, reason in [
        (torch.nn.Linear(1, 1), {}, "not a torchvision, ultralytics or transformers model"),
        (model, {"method": ak.create_assigner("atss")}, "by its name"),
        (model, {"method": "atss", "top_k": 3}, "Did you mean 'topk'"),
        (model, {"method": "autoassign", "loss": "host"}, "it is soft"),
        (model, {"method": "simota:l1_from=0.5"}, "l1_from belongs to its own loss"),
        (model, {"loss": "actual"}, "Unknown loss"),
    ]:
        with pytest.raises(ak.InputError, match=reason):
            ak.attach(target, **options)
    monkeypatch.setattr(torchvision, "__version__", "0.15.2+cpu")
    with pytest.raises(ak.InputError, match=r"requires 0\.26 or later"):
        ak.attach(model)
