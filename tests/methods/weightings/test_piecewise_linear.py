"""Linear segments reproduce a random ReLU network on every value."""

import pytest
import torch

import assignkit as ak
from assignkit.methods.weightings.piecewise_linear import find_segments


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("seed", "value_count"), list(enumerate([0, 1, 2, 50, 5000])))
def test_segments_give_exact_outputs_and_gradients(seed, value_count, backend):
    pytest.importorskip(backend)
    torch.manual_seed(seed)
    layers = torch.nn.ModuleList(torch.nn.Linear(*sizes) for sizes in [(1, 64), (64, 64), (64, 1)])

    def run_network(values):
        outputs = [layers[0](values[:, None])]
        for layer in layers[1:]:
            outputs.append(layer(outputs[-1].relu()))
        return outputs

    def compute_output(values):
        return run_network(values)[-1][:, 0]

    values = (3 * torch.randn(value_count)).round(decimals=2)  # Rounding gives duplicates.
    with ak.ops.use_backend(backend):
        segments = find_segments(torch.cat([torch.full((7,), torch.inf), values]), run_network, len(layers))
    assert segments.size.sum() == value_count
    expected, interpolated = compute_output(values), segments.interpolate_function(values, compute_output)
    torch.testing.assert_close(interpolated, expected)
    totals = expected.sum(), interpolated.sum(), (compute_output(segments.mean) * segments.size).sum()
    expected_gradients, *others = (torch.autograd.grad(total, list(layers.parameters())) for total in totals)
    for gradients in others:
        torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-5 * value_count)
