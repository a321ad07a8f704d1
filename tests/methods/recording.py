"""Records the operators and device synchronizations of a call."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
RESHAPING = {"_unsafe_view", "clone"}  # `reshape` skips these when an axis happens to have one entry
SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}


class Recorder(TorchDispatchMode):
    """Records the operators, those whose result size needs a synchronization, and the largest result."""

    def __init__(self):
        super().__init__()
        self.operators, self.synchronizations, self.largest = [], [], 0
        self.has_masked_expanded_view = False  # Apple GPUs get boolean indexing of an expanded view wrong

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        result = function(*args, **kwargs)
        if not function.is_view and name not in RESHAPING:
            self.operators.append(name)
        by_mask = name == "index" and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        self.has_masked_expanded_view |= by_mask and 0 in args[0].stride()
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in SIZED_BY_VALUES or by_mask or unsized:
            self.synchronizations.append(name)
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.numel())
        return result


class ReadRecorder(TorchFunctionMode):
    """Records each time that Python reads a tensor's values."""

    def __init__(self):
        super().__init__()
        self.synchronizations = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS:
            self.synchronizations.append(function.__name__)
        return function(*args, **kwargs or {})


def record_operators(call):
    """Return the operators and the device synchronizations of a call, after a first call that builds the tables."""
    call()
    with ReadRecorder() as reads, Recorder() as recorder:
        call()
    return recorder.operators, reads.synchronizations + recorder.synchronizations
