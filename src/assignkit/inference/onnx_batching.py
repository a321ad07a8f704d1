"""Extension of a single-image ONNX model to any batch size."""

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_graph, make_node, make_tensor_value_info, tensor_dtype_to_np_dtype
from onnx.numpy_helper import from_array


def add_batch_axis(model: onnx.ModelProto) -> None:
    """Make `model` take (B, 3, H, W) images instead of (1, 3, H, W), in place.

    Its graph becomes the body of a Loop over the images, because their numbers of candidates differ. Each (D, ...)
    output is concatenated over the batch, and the new output "image_indices" gives the image of each row.
    """
    graph = model.graph
    (images,) = graph.input
    names = [output.name for output in graph.output]
    _rename_values(graph, {name: f"single.{name}" for name in (images.name, *names)})
    graph.output.append(make_tensor_value_info("image_indices", TensorProto.INT64, ["detections"]))

    def declare_outputs(prefix: str) -> list[onnx.ValueInfoProto]:
        values = [
            onnx.ValueInfoProto(name=f"{prefix}.{output.name}", type=output.type) for output in graph.output
        ]
        for value in values:
            value.type.tensor_type.shape.dim[0].dim_param = f"{prefix}_rows"
        return values

    names.append("image_indices")
    body = make_graph(
        [
            make_node("Unsqueeze", ["loop.index", "loop.axes"], ["loop.indices"]),
            make_node("Gather", [images.name, "loop.indices"], [f"single.{images.name}"]),
            *graph.node,
            make_node("Shape", ["single.scores"], ["loop.count"]),
            make_node("Expand", ["loop.indices", "loop.count"], ["single.image_indices"]),
            *(
                make_node("Concat", [f"previous.{name}", f"single.{name}"], [f"next.{name}"], axis=0)
                for name in names
            ),
            make_node("Identity", ["previous.condition"], ["next.condition"]),
        ],
        "detect_image",
        [
            make_tensor_value_info("loop.index", TensorProto.INT64, []),
            make_tensor_value_info("previous.condition", TensorProto.BOOL, []),
            *declare_outputs("previous"),
        ],
        [make_tensor_value_info("next.condition", TensorProto.BOOL, []), *declare_outputs("next")],
        [*graph.initializer, from_array(np.array([0]), "loop.axes")],
    )
    del graph.node[:], graph.initializer[:]
    # OpenVINO rejects an empty initial value of a Loop, so each output starts with a dummy row that is sliced off.
    constants = {
        "loop.condition": np.array(True),
        "slice.start": np.array([1]),
        "slice.end": np.array([2**31 - 1]),
    }
    for output in graph.output:
        tensor_type = output.type.tensor_type
        shape = [1, *(axis.dim_value for axis in tensor_type.shape.dim[1:])]
        constants[f"initial.{output.name}"] = np.zeros(shape, tensor_dtype_to_np_dtype(tensor_type.elem_type))
    graph.initializer.extend(from_array(value, name) for name, value in constants.items())
    loop_inputs = ["loop.batch_size", "loop.condition", *(f"initial.{name}" for name in names)]
    graph.node.extend(
        [
            make_node("Shape", [images.name], ["loop.batch_shape"], end=1),
            make_node("Squeeze", ["loop.batch_shape"], ["loop.batch_size"]),
            make_node("Loop", loop_inputs, [f"final.{name}" for name in names], body=body),
            *(make_node("Slice", [f"final.{name}", "slice.start", "slice.end"], [name]) for name in names),
        ]
    )


def _rename_values(graph: onnx.GraphProto, new_names: dict[str, str]) -> None:
    """Rename values in the nodes of `graph` and of its subgraphs."""
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [new_names.get(name, name) for name in values]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_values(attribute.g, new_names)
