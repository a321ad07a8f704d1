import pytest

from assignkit.data import Kind, read_dataset
from tests.data.files import get_boxes, get_read_error, write_patch_image, write_text

RECORDS = """0--Parade/a.jpg
0
0 0 0 0 0 0 0 0 0 0
0--Parade/b.jpg
4
10 20 30 10 2 0 0 0 0 0
5 5 0 9 0 0 0 0 0 0
5 5 -2 9 0 0 0 0 0 0
1 2 3 4 0 0 0 1 0 0
"""


@pytest.fixture
def file(tmp_path):
    for stem in "ab":
        write_patch_image(tmp_path / "WIDER_val" / "images" / "0--Parade" / f"{stem}.jpg")
    write_text(tmp_path / "wider_face_split" / "readme.txt", "blur:\n  clear->0")
    return tmp_path / "wider_face_split" / "wider_face_val_bbx_gt.txt"


@pytest.mark.parametrize(
    "text", [RECORDS, "\ufeff" + RECORDS.replace("\n", " \r\n\r\n"), RECORDS.replace("0 " * 9 + "0\n", "")]
)
def test_empty_images_zero_area_boxes_and_invalid_faces_are_read(file, text):
    for path in (write_text(file, text), file.parents[1]):
        dataset = read_dataset(path)
        split = dataset.split("val")
        assert (dataset.format, dataset.classes, dataset.counts) == ("wider", ["face"], {"flat": 2})
        assert (split.offsets.tolist(), get_boxes(split)) == ([0, 0, 2], [[10, 20, 40, 30], [1, 2, 4, 6]])
        assert split.kinds.tolist() == [Kind.OBJECT, Kind.INVALID]


def test_file_of_any_name_is_read_without_images(tmp_path):
    split = read_dataset(write_text(tmp_path / "faces.txt", RECORDS), images=False).split("all")
    assert (split[1].size, split[1].boxes[0].tolist()) == ((0, 0), [10, 20, 40, 30])


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ("\n4\n", "\n5\n", "line 4: '0--Parade/b.jpg' must be followed by its number of rows, 4, got '5'"),
        ("\n4\n", "\nfour\n", "got 'four'"),
        ("10 20 30", "10 x 30", "line 6: expected x, y, width, height"),
        ("b.jpg", "c.jpg", "line 4: the image '0--Parade/c.jpg' is missing"),
    ],
)
def test_invalid_record_raises_with_its_line(file, old, new, expected_text):
    message = get_read_error(write_text(file, RECORDS.replace(old, new)))
    assert message.startswith(str(file)) and expected_text in message
