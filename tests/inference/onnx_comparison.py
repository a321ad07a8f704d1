"""Running an export with the example in docs/export.md, and comparing it with `predict`."""

import numpy as np

from assignkit.engine.predict import predict
from tests.manual import first_example


def load_documented_detect(file):
    names = {}
    exec(first_example("export.md").replace('"RUN/model.onnx"', repr(str(file))), names)
    return names["detect"]


def measure_differences(run, file, paths, min_score):
    """Return (D, 2) differences in pixels and score from each detection of `predict` to the nearest exported one."""
    detect, differences = load_documented_detect(file), []
    for path in paths:
        boxes, scores, names = detect(path)
        records = predict(run, path, min_score=min_score, quiet=True)
        assert sorted(names) == sorted(record["category_name"] for record in records), path
        for record in records:
            x, y, w, h = record["bbox"]
            difference = np.column_stack(
                [abs(boxes - record.get("obb", [x, y, x + w, y + h])).max(1), abs(scores - record["score"])]
            )
            difference = difference[np.array(names) == record["category_name"]]
            differences.append(difference[difference.sum(1).argmin()])
    return np.array(differences)
