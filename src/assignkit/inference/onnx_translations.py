"""ONNX translations of the operators that the exporter lacks.

onnxscript compiles a `script` body, whose operators are ONNX's and not Python's, so mypy cannot check it.
`typing.no_type_check` is no alternative: it hides the annotations from which the exporter counts the outputs.
"""
# mypy: ignore-errors

from typing import Any

from onnxscript import INT64, opset18, script


def translate_stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """Translate a stable sort to ONNX's TopK, which preserves the order of equal values."""
    axis: Any = opset18.Constant(value_ints=[dim])
    count = opset18.Gather(opset18.Shape(values), axis)
    return opset18.TopK(values, count, axis=dim, largest=descending, sorted=True)


@script(default_opset=opset18)
def translate_resolve_suppressions(rows: INT64[None], columns: INT64[None], ones: INT64[None]) -> INT64[None]:
    """Translate `resolve_suppressions` to a Loop."""
    is_kept = opset18.Identity(ones)
    has_changed = opset18.Greater(opset18.Size(rows), 0)
    while has_changed:
        counts = opset18.ScatterElements(ones, columns, opset18.Gather(is_kept, rows), reduction="add")
        updated = opset18.Cast(opset18.Equal(counts, 1), to=INT64.dtype)
        has_changed = opset18.Greater(opset18.ReduceSum(opset18.Abs(updated - is_kept), keepdims=0), 0)
        is_kept = opset18.Identity(updated)
    return is_kept
