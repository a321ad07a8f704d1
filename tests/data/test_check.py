import os
import subprocess
import sys

import msgspec
import pytest

from assignkit.data.check import check
from assignkit.errors import InputError
from tests.data.files import get_read_error, write_coco_records, write_patch_image, write_text


def test_report_counts_images_objects_and_repairs(tmp_path):
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    annotations = [{"bbox": [5, 5, 0, 5]}, {"bbox": [90, 70, 20, 5]}, {"category_id": 2, "iscrowd": 1}]
    write_coco_records(
        tmp_path / "train.json", [{}, {"id": 2, "file_name": "b.jpg"}], annotations, categories
    )
    write_coco_records(tmp_path / "val.json", [{"file_name": "c.jpg"}], [{}], categories)
    for stem in "abc":
        write_patch_image(tmp_path / f"{stem}.jpg")
    report = msgspec.json.decode(msgspec.json.encode(check(tmp_path)))
    assert (report["classes"], report["images"], report["objects"]) == (["cat", "dog"], 3, 3)
    assert (report["first_box"], report["clipped"], report["left_out"]) == ([90, 70, 100, 75], 1, 1)
    assert report["per_class"] == {"cat": 2, "dog": 1}
    assert report["splits"]["train"] == {
        "images": 2,
        "objects": 2,
        "ignored": 1,
        "empty_images": 1,
        "most_objects": 2,
        "per_class": {"cat": 1, "dog": 1},
    }


def test_check_command_runs_without_torch_scipy_and_matplotlib(tmp_path):
    """Importing them takes seconds, so modules that fail on import shadow them."""
    write_patch_image(tmp_path / "a.jpg")
    for name in ("torch", "scipy", "matplotlib"):
        write_text(tmp_path / "shadows" / f"{name}.py", f"raise SystemExit('{name} was imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "shadows"), *sys.path])}
    command = [sys.executable, "-m", "assignkit", "check", write_coco_records(tmp_path / "val.json")]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert result.returncode == 0 and "cat" in result.stdout, result.stderr


def test_split_without_objects_gets_a_warning(tmp_path):
    for split, annotations in (("train", []), ("val", [{}]), ("test", [])):
        write_coco_records(
            tmp_path / f"{split}.json",
            [{"file_name": write_patch_image(tmp_path / f"{split}.jpg").name}],
            annotations,
        )
    _identical_images, note = check(tmp_path).notes
    assert note.startswith("The train split has no objects")


def test_every_problem_is_listed_once(tmp_path):
    write_text(tmp_path / "a.txt", "0 320 240 50 80\n0 0.5 0.5 0.1 0.1\nx")
    content = write_patch_image(tmp_path / "a.jpg", (400, 400)).read_bytes()
    (tmp_path / "b.jpg").write_bytes(content[: len(content) // 2])
    write_text(tmp_path / "c.jpg", "<html>")
    with pytest.raises(InputError) as caught:
        check(tmp_path)
    locations = [line.removeprefix(f"{tmp_path}/").split(":")[0] for line in str(caught.value).splitlines()]
    assert locations == ["a.txt, line 1", "a.txt, line 3", "c.jpg", "b.jpg"]
    assert "3 problems in all" in get_read_error(tmp_path)


def test_corrupt_file_does_not_hide_other_errors(tmp_path):
    write_patch_image(tmp_path / "a.jpg")
    write_text(tmp_path / "train.json", '{"images": [],\n"annotations": [],\n}')
    write_coco_records(
        tmp_path / "val.json", [{}, {"id": 2, "file_name": "b.jpg"}], [{"bbox": 3}, {"category_id": 9}, {}]
    )
    with pytest.raises(InputError, match=r"(?s)on line 3.*images\[1\].*annotations\[0\].*annotations\[1\]"):
        check(tmp_path)
    with pytest.raises(InputError, match=r"(?s)line 1: the image.*line 3: .*line 4: "):
        check(write_text(tmp_path / "faces_bbx_gt.txt", "gone.jpg\n2\n1 x 3 4\n1 2 3"))


def test_masks_are_counted_and_invalid_ones_get_a_warning(tmp_path):
    write_patch_image(tmp_path / "a.jpg")
    segmentations = [[[1, 1, 9, 1, 9, 9]], [], {"size": [80, 100], "counts": [1]}]
    report = check(
        write_coco_records(
            tmp_path / "val.json",
            annotations=[{"segmentation": segmentation} for segmentation in segmentations],
        )
    )
    assert report.masks == 1 and "a.jpg, object 3" in report.notes[0]
