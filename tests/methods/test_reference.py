"""The outputs of published implementations, reproduced by the library and by the oracles."""

from contextlib import nullcontext

import pytest
import torch

import assignkit as ak
from tests.kernels.backend import KERNEL_DEVICE, is_case_sampled, use_kernels
from tests.methods.comparison import differentiate_loss, get_pair_weights
from tests.oracles import create_oracle
from tests.reference import Reference, assert_relative
from tests.scenes import move_scene

PEERS = {
    "atss": ("atss", {}),
    "autoassign": ("autoassign", {"overlap": "last"}),
    "autoassign_official": ("autoassign", {"overlap": "last"}),
    "dsla": ("dsla", {}),
    "fcos": ("fcos", {}),
    "fcos_torchvision": ("fcos", {"closed": False}),
    "freeanchor": ("freeanchor", {}),
    "hungarian": ("hungarian", {}),
    "maxiou": ("maxiou", {"low_quality": "torchvision"}),
    "ota": ("ota", {}),
    "paa": ("paa", {"variant": "mmdet"}),
    "simota": ("simota", {}),
    "tal": ("tal", {}),
}
VARIED = {"fcos": ["radius"], "maxiou": ["high", "low"], "tal": ["topk", "alpha", "beta"]}
GRADIENTS = {"boxes": "pred_boxes", "center_prior.mean": "center_mean", "center_prior.sigma": "center_sigma"}

both_cases = pytest.mark.parametrize("case", "ab")


@pytest.fixture(params=["torch", "triton", "oracle"])
def version(request):
    if request.param == "triton" and not is_case_sampled(request.node.name, weight=15):
        pytest.skip("set ASSIGNKIT_INTERPRETER_STRIDE=1 to run every case in Triton's interpreter")
    with use_kernels() if request.param == "triton" else nullcontext():
        yield request.param


def get_scene(reference, version):
    return move_scene(reference.scene, KERNEL_DEVICE if version == "triton" else "cpu")


def load(shared, peer, case):
    reference, (name, options) = Reference(shared, f"{peer}_{case}"), PEERS[peer]
    return reference, name, options | {key: reference.params.get(key) for key in VARIED.get(name, [])}


def test_every_file_is_covered(shared):
    files = {path.stem for path in (shared / "reference").glob("*.npz")}
    assert files >= {f"{peer}_{case}" for peer in PEERS for case in "ab"}
    assert {file[:-2] for file in files} == set(PEERS)


@both_cases
@pytest.mark.parametrize(
    "peer", [peer for peer in PEERS if not peer.startswith(("autoassign", "freeanchor"))]
)
def test_assignment_matches_reference(shared, peer, case, version):
    reference, name, options = load(shared, peer, case)
    assigner = (create_oracle if version == "oracle" else ak.create_assigner)(name, **options)
    actual = assigner(get_scene(reference, version))
    assert torch.equal(actual.matched.cpu(), reference.matched)
    if "quality" in reference:
        torch.testing.assert_close(actual.quality.cpu(), reference["quality"], atol=1e-4, rtol=0)


@both_cases
@pytest.mark.parametrize("peer", ["autoassign", "autoassign_official", "freeanchor", "paa"])
def test_loss_and_gradients_match_reference(shared, peer, case, version):
    reference, name, options = load(shared, peer, case)
    prior = {key: reference[f"center_{key}"] for key in ("mean", "sigma") if f"center_{key}" in reference}
    state = {f"center_prior.{key}": value.requires_grad_() for key, value in prior.items()}
    if version != "oracle":
        loss = ak.create_loss(name, reference.params["num_classes"], **options)
        loss.load_state_dict(state)
        scene = get_scene(reference, version)
        terms, gradients = differentiate_loss(loss.to(scene.device), scene)
    else:
        terms, gradients = differentiate_loss(
            create_oracle(name, **options, **prior).loss, reference.scene, state
        )
    actual = {f"loss_{key}": term for key, term in terms.items()}
    actual |= {f"grad_{GRADIENTS.get(key, key)}": gradient for key, gradient in gradients.items()}
    assert actual.keys() == {key for key in reference if key.startswith(("loss_", "grad_"))}
    for key, value in actual.items():
        assert_relative(value, reference[key])


@both_cases
def test_freeanchor_bags_match_reference(shared, case):
    reference, name, _ = load(shared, "freeanchor", case)
    members = get_pair_weights(ak.create_assigner(name)(reference.scene)) >= 0
    assert torch.equal(members, torch.zeros_like(members).scatter(1, reference["bags"].long(), True))


@both_cases
def test_paa_candidates_match_reference(shared, case):
    reference, _, _ = load(shared, "paa", case)
    reference["matched"] = reference["candidates"]
    assert torch.equal(
        ak.create_assigner("maxiou", high=0.1, low=0.1)(reference.scene).matched, reference.matched
    )
