"""A stand-in for the CUDA graphs of `ReplayedFunction`, on CPU tensors."""

from contextlib import nullcontext
from types import SimpleNamespace


def emulate_replay(monkeypatch, offset=0):
    """Make a replay call the captured function and overwrite its first outputs, plus `offset`. Return the graphs."""

    def capture(function):
        def replay():
            for output, result in zip(outputs, function(), strict=True):
                output.resize_(result.shape).copy_(result + offset if result.is_floating_point() else result)

        outputs = [output.clone() for output in function()]
        graphs.append(SimpleNamespace(replay=replay))
        return graphs[-1], outputs

    graphs, pool = [], SimpleNamespace(use_stream=nullcontext, capture=capture)
    monkeypatch.setattr("assignkit.cuda_graph.GraphPool", lambda _: pool)
    monkeypatch.setattr("assignkit.losses.replay.get_backend_name", lambda _: "triton")
    return graphs
