from copy import deepcopy

import pytest
import timm
import torch
from torch import nn

from assignkit.models.conv_bn_fusion import fuse_batch_norms
from assignkit.models.fused_conv import FoldedKernels


def test_fused_frozen_norm_follows_changes_to_its_tensors():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4)), torch.randn(2, 3, 5, 5)
    convolution, norm = model
    fuse_batch_norms(model, [model.eval()(images)])
    model.train()
    norm.eval().requires_grad_(False)
    for change in [lambda: None, norm.running_var.uniform_, norm.bias.normal_, model.double]:
        change()
        inputs = images.to(norm.weight.dtype)
        features = torch.conv2d(inputs, convolution.weight)
        expected = nn.functional.batch_norm(
            features, norm.running_mean, norm.running_var, norm.weight, norm.bias
        )
        torch.testing.assert_close(model(inputs), expected)
        assert norm(features) is features  # The convolution applies it.


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet", "densenet121"])
@pytest.mark.parametrize("training", [False, True])
def test_fusion_preserves_outputs_and_gradients(name, training):
    torch.manual_seed(0)
    reference = timm.create_model(name, features_only=True, out_indices=(1, 2)).double()
    for tensor in reference.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    fused, images = deepcopy(reference), torch.randn(2, 3, 32, 32).double()
    fuse_batch_norms(fused, fused.eval()(images))
    fused = deepcopy(fused)
    assert any(hasattr(module, "fused_norm") for module in fused.modules())
    results = []
    for model in (reference, fused):
        maps = model.train(training)(images)
        maps[-1].square().mean().backward()
        results.append((maps, {key: p.grad for key, p in model.named_parameters() if p.grad is not None}))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "lcnet_035", "tf_mobilenetv3_small_minimal_100"]
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_float32_inference_matches_unfused_model(name, memory_format):
    """The models have a separate ReLU, and SiLU, Hardswish and ReLU within the BatchNorm layer."""
    torch.manual_seed(0)
    reference = timm.create_model(name, features_only=True, out_indices=(1, 2)).eval()
    for tensor in reference.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    fused, images = deepcopy(reference), torch.randn(2, 3, 37, 30).contiguous(memory_format=memory_format)
    fuse_batch_norms(fused, fused(images))
    with torch.no_grad():
        torch.testing.assert_close(fused(images), reference(images), atol=1e-4, rtol=1e-4)


def test_folded_kernels_apply_only_to_inference_in_their_context():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval(), torch.randn(2, 3, 5, 5)
    nn.init.uniform_(model[1].running_var)
    original, changed = deepcopy(model), deepcopy(model)
    fuse_batch_norms(model, [model(images)])
    kernels = FoldedKernels(model)
    nn.init.normal_(changed[0].weight)
    model.load_state_dict(changed.state_dict())
    with kernels:
        torch.testing.assert_close(model(images), changed(images))
        with torch.no_grad():
            torch.testing.assert_close(model(images), original(images))
    with torch.no_grad():
        torch.testing.assert_close(model(images), changed(images))


def test_gradient_passes_through_frozen_layers():
    torch.manual_seed(0)
    reference = timm.create_model("lcnet_035", features_only=True, out_indices=(1,)).eval()
    fused, images = deepcopy(reference), torch.randn(2, 3, 16, 16, requires_grad=True)
    fuse_batch_norms(fused, fused(images))
    actual, expected = (model.requires_grad_(False)(images)[0].sum() for model in (fused, reference))
    torch.testing.assert_close(*(torch.autograd.grad(output, images) for output in (actual, expected)))
