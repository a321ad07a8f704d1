"""Graph replay against eager execution: with real graphs on CUDA, and with emulated ones on the CPU."""

from copy import deepcopy

import pytest
import torch
from torch import distributed

from assignkit.methods.atss import ATSS
from tests.forks import join_process_group, run_processes
from tests.training.graph_emulation import create_batch, create_train_step, emulate_graphs

REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=REQUIRES_CUDA)]
# (object count, image shape, ignore region count): two shapes, then a capacity overflow, then regions.
BATCHES = [(5, (64, 96), 0), (0, (64, 96), 0), (7, (96, 64), 0), (9, (64, 96), 0), (40, (64, 96), 0)]
BATCHES += [(3, (96, 64), 0), (4, (64, 96), 2), (6, (64, 96), 0)]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    if request.param == "cpu":
        emulate_graphs(monkeypatch)
    return request.param


def get_parameters(train_step):
    return [*train_step.model.parameters(), *train_step.loss.parameters()]


def flatten_state(train_step):
    """Return a copy of the model's, the loss's and the EMA's tensors as one vector."""
    parts = [train_step.state_dict()[name] for name in ("objective", "average")]
    return torch.cat([value.flatten().float().cpu() for part in parts for value in part.values()])


def assert_same_step(replayed, eager, batch, step, tolerance=0.01):
    """Take one step from the same state with both, and compare the metrics and the updates."""
    eager.load_state_dict(deepcopy(replayed.state_dict()))
    before = flatten_state(replayed)
    actual, expected = (x.run(batch, step, step / 10, with_statistics=True).read() for x in (replayed, eager))
    assert (actual is None) == (expected is None)
    if expected is not None:
        assert actual.losses == pytest.approx(expected.losses, rel=tolerance, abs=1e-6)
        assert actual.metric_sums.keys() == expected.metric_sums.keys()
        torch.testing.assert_close(
            actual.metric_sums, expected.metric_sums, rtol=tolerance, atol=1e-3, check_dtype=False
        )
    error = (flatten_state(replayed) - flatten_state(eager)).norm()
    assert error <= tolerance * (flatten_state(eager) - before).norm()
    parameters = [torch.cat([p.detach().flatten() for p in get_parameters(x)]) for x in (replayed, eager)]
    assert (parameters[0] - parameters[1]).abs().mean() <= 1e-5
    return expected


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "autoassign"},
        {"method": "tal", "optim.name": "adamw"},
        {"method": "simota", "optim.name": "sgd"},
    ],
    ids=lambda settings: settings["method"],
)
@pytest.mark.slow(keep="autoassign")
def test_replay_matches_eager_across_shapes_and_capacities(device, settings):
    replayed, eager = (
        create_train_step(device, **settings),
        create_train_step(device, cuda_graph=False, **settings),
    )
    for step, arguments in enumerate(BATCHES):
        assert assert_same_step(replayed, eager, create_batch(step, *arguments), step) is not None
    assert replayed.graph_runner.capture_count == 4
    assert eager.graph_runner is None


def test_replay_matches_eager_with_swn_and_depression(device):
    replayed, eager = (
        create_train_step(device, method="mal", weighting="swn", cuda_graph=x) for x in (True, False)
    )
    for step in (0, 3, 8):
        assert assert_same_step(replayed, eager, create_batch(step), step) is not None
    assert replayed.graph_runner.capture_count == 1
    assert replayed.loss.network.output.bias.all()


@REQUIRES_CUDA
def test_each_replay_draws_new_samples_and_anchors():
    settings = {"weighting": "random:batch=8", "network.meta_anchor": True, "optim.lr": 1e-12}
    train_step = create_train_step("cuda", **settings)
    losses = [train_step.run(create_batch(0), 0, 0.0).read().losses["bbox"] for _ in range(4)]
    assert train_step.graph_runner.capture_count == 1
    assert len({round(loss, 3) for loss in losses}) > 1


@REQUIRES_CUDA
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_replay_matches_eager_in_half_precision(precision):
    replayed, eager = (create_train_step("cuda", precision=precision, cuda_graph=x) for x in (True, False))
    step_metrics = [
        assert_same_step(replayed, eager, create_batch(step), step % 9, 0.05) for step in range(16)
    ]
    assert step_metrics[-1] is not None
    assert replayed.state_dict()["scaler"] == eager.state_dict()["scaler"]
    assert replayed.graph_runner.capture_count == 1


@REQUIRES_CUDA
def test_replay_does_not_synchronize():
    train_step, batch = create_train_step("cuda"), create_batch(0)
    batch = batch._replace(images=batch.images.cuda())
    train_step.run(batch, 0, 0.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = train_step.run(batch, 1, 0.1, with_statistics=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.read().losses["pos"] > 0


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_non_finite_step_is_rolled_back_on_the_device(device, optimizer):
    train_step, factor = create_train_step(device, **{"optim.name": optimizer}), torch.ones((), device=device)
    train_step.model.backbone.register_forward_hook(lambda _, __, maps: [x * factor for x in maps])
    assert train_step.run(create_batch(0), 0, 0.1).read() is not None
    before = deepcopy(train_step.state_dict())
    factor.fill_(torch.nan)
    assert train_step.run(create_batch(1), 1, 0.2, with_statistics=True).read() is None
    after = train_step.state_dict()
    for state in (before, after):
        state["optimizer"] = state["optimizer"]["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    factor.fill_(1)
    assert train_step.run(create_batch(2), 2, 0.3).read() is not None
    assert train_step.graph_runner.capture_count == 1


@pytest.mark.parametrize("failure", ["mismatch", "capture_error"])
def test_failed_verification_falls_back_to_eager_with_unchanged_state(device, failure):
    def corrupt_capture(_, __, terms):
        calls.append(None)
        if len(calls) > 1 and not messages:
            if failure == "capture_error":
                terms["pos"].item()  # raises in a real capture
                raise RuntimeError("called a synchronizing CUDA operation")
            return terms | {"pos": 2 * terms["pos"]}
        return terms

    messages, calls = [], []
    train_step, eager = (
        create_train_step(device, messages.append),
        create_train_step(device, cuda_graph=False),
    )
    train_step.loss.register_forward_hook(corrupt_capture)
    for step in range(2):
        assert assert_same_step(train_step, eager, create_batch(step), step) is not None
    (message,) = messages
    assert ("loss.pos is" if failure == "mismatch" else "synchronizing") in message
    assert train_step.graph_runner is None


def test_models_and_losses_without_static_shapes_run_eagerly(device, monkeypatch):
    monkeypatch.setattr(ATSS, "has_static_shapes", False)
    for settings in [{"method": "atss"}, {"method": "atss", "weighting": "swn"}]:
        train_step = create_train_step(device, **settings)
        assert train_step.graph_runner is None
        assert train_step.run(create_batch(0), 0, 0.1).read() is not None


def train_in_two_processes(rank, device, directory):
    """Each process sees new shapes and capacities at other steps, and the second one never captures."""
    join_process_group(rank, directory)
    if device == "cpu":
        emulate_graphs(pytest.MonkeyPatch())
    eager = create_train_step(device, process_count=2, cuda_graph=False)
    parameters = []
    for cuda_graph in (True, rank == 0):
        train_step = create_train_step(device, process_count=2, cuda_graph=cuda_graph)
        for step in range(4):
            assert_same_step(
                train_step, eager, create_batch(step + 9 * rank, *BATCHES[step + 2 * rank]), step
            )
        assert (train_step.graph_runner is not None) == cuda_graph
        parameters.append([parameter.cpu() for parameter in get_parameters(train_step)])
    torch.save(parameters, directory / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.parametrize("device", DEVICES)
def test_processes_capture_independently_and_keep_equal_parameters(device, tmp_path):
    assert run_processes(train_in_two_processes, (0, device, tmp_path), (1, device, tmp_path)) == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=1e-5)
