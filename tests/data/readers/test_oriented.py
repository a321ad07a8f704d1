"""Oriented boxes from DOTA, YOLO-OBB, roLabelImg, CVAT and COCO."""

import json
import math
import shutil

import numpy as np
import pytest
import shapely
from PIL import Image

from assignkit.data import Kind, read_dataset
from assignkit.data.check import check
from assignkit.data.images import read_image
from assignkit.data.readers import ensure_box_kind
from assignkit.engine.evaluate import evaluate
from assignkit.errors import InputError
from assignkit.runs.fingerprint import compute_fingerprint
from assignkit.runs.stored_split import record_split
from tests.data.files import (
    format_object_element,
    get_boxes,
    get_file_names,
    get_read_error,
    write_coco_records,
    write_patch_image,
    write_text,
    write_voc_elements,
)
from tests.data.oriented import (
    compute_polygon_iou,
    format_dota_row,
    list_corners,
    to_polygon,
    write_dota_image,
)

BOX = [50, 40, 40, 10, math.radians(30)]  # on an image of 100x80
CORNERS = list_corners(BOX)
CVAT_BOX = '<box label="car" xtl="30" ytl="35" xbr="70" ybr="45" rotation="30.00"/>'
ROTATION = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"


def format_yolo_row(points):
    return " ".join(["0", *map(str, (points / (100, 80)).ravel())])


def format_robndbox(box=BOX, extra=""):
    fields = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("cx", "cy", "w", "h", "angle"), box, strict=True)
    )
    return f"<object><type>robndbox</type><name>car</name>{extra}<robndbox>{fields}</robndbox></object>"


def write_cvat(directory, shapes, attributes='name="a.png"'):
    image = f'<image id="0" {attributes} width="100" height="80">{shapes}</image>'
    return write_text(
        directory / "annotations.xml", f"<annotations>\n<version>1.1</version>{image}</annotations>"
    )


def write_coco(directory, **annotation):
    return write_coco_records(directory / "a.json", [{"file_name": "a.png"}], [annotation])


WRITERS = {
    "dota": lambda path: write_text(
        path / "labelTxt/a.txt", f"imagesource:GoogleEarth\ngsd:0.1\n{format_dota_row(BOX)}"
    ),
    "yolo": lambda path: write_text(path / "labels/a.txt", format_yolo_row(CORNERS)),
    "rolabelimg": lambda path: write_voc_elements(path / "rotate_xml/a.xml", format_robndbox()),
    "cvat": lambda path: write_cvat(path, CVAT_BOX),
    "cvat_voc": lambda path: write_voc_elements(
        path / "Annotations/a.xml", format_object_element((31, 36, 70, 45), extra=ROTATION)
    ),
    "cvat_coco": lambda path: write_coco(
        path, bbox=[30, 35, 40, 10], attributes={"occluded": False, "rotation": 30}
    ),
    "coco_obb": lambda path: write_coco(path, bbox=[*CORNERS.min(0), *np.ptp(CORNERS, 0)], obb=BOX),
}


@pytest.fixture
def root(tmp_path):
    write_patch_image(tmp_path / "images/a.png")
    return tmp_path


def read_boxes(path, oriented=True):
    return read_dataset(path, oriented=oriented).split("all").boxes


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_oriented_box_or_its_hull(root, name):
    WRITERS[name](root)
    np.testing.assert_allclose(read_boxes(root), [BOX], atol=1e-3)
    np.testing.assert_allclose(read_boxes(root, False), [to_polygon(BOX).bounds], atol=1e-3)
    upright, oriented = check(root), check(root, oriented=True)
    assert (upright.oriented, oriented.oriented) == (True, True)
    assert [any("--oriented" in note for note in each.notes) for each in (upright, oriented)] == [True, False]


def test_polygons_give_their_smallest_rectangle_in_pixels(root):
    polygon = np.insert(CORNERS, 1, CORNERS.mean(0), 0)
    points = ";".join(f"{x},{y}" for x, y in polygon)
    for file in (
        lambda: write_text(root / "labels/a.txt", format_yolo_row(polygon)),
        lambda: write_coco(root, segmentation=[polygon.ravel().tolist()]),
        lambda: write_cvat(root, f'<polygon label="car" points="{points}"/>'),
    ):
        written = file()
        np.testing.assert_allclose(read_boxes(root), [BOX], atol=1e-3)
        assert not check(root).oriented
        written.unlink()


def test_upright_labels_become_axis_aligned_boxes_with_a_note(root):
    write_text(root / "labels/a.txt", "0 0.5 0.5 0.4 0.125\n0 0.5 0.5 0.1 0.5")
    dataset = read_dataset(root, oriented=True)
    assert get_boxes(dataset.split("all")) == [[50, 40, 40, 10, 0], [50, 40, 40, 10, -1.571]]
    assert any("no angles" in note for note in dataset.notes)
    with pytest.raises(InputError, match="masks=True needs upright boxes"):
        read_dataset(root, masks=True, oriented=True)


def test_dota_flags_names_and_degenerate_rows(root):
    rows = [
        format_dota_row(BOX, "small-vehicle", 1),
        format_dota_row(BOX, "storage tank", 2),
        format_dota_row([98, 40, 40, 10, 1], "ship", ""),
        format_dota_row([-15, -15, 60, 4, -math.pi / 4], "ship"),  # Only its hull reaches the image.
        "1 1 2 2 3 3 4 4 ship 0",
    ]
    write_text(root / "labelTxt/a.txt", "\r\n".join(rows))
    dataset = read_dataset(root, oriented=True)
    sample = dataset.split("all")[0]
    assert (dataset.format, dataset.classes) == ("dota", ["ship", "small-vehicle", "storage tank"])
    assert (sample.labels.tolist(), sample.kinds.tolist()) == (
        [1, 2, 0],
        [Kind.DIFFICULT, Kind.DIFFICULT, Kind.OBJECT],
    )
    np.testing.assert_allclose(sample.boxes[2], [98, 40, 40, 10, 1], atol=1e-3)
    assert dataset.counts == {"flat": 2}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 2 3 4 5 6 7 car 0", "expected x1 y1"),
        ("1 2 3 4 5 6 7 nan car", "expected x1 y1"),
        ("1 2 3 4 5 6 7 8", "expected x1 y1"),
        ("1 2 3 4 5 6 7 8 car 0.93", "flag must be 0, 1 or 2, got 0.93"),
        ("1 2 3 4 5 6 7 8 9 10 car 0", "8 coordinates"),
    ],
)
def test_invalid_dota_row_names_its_line(root, row, message):
    write_text(root / "labelTxt/a.txt", f"{format_dota_row(BOX)}\n{row}")
    error = get_read_error(root)
    assert "a.txt, line 2" in error
    assert message in error


@pytest.mark.parametrize("directory", ["labelTxt", "annfiles", "labels", "labelTxt-v1.5", "images"])
def test_dota_directories_with_an_empty_file(tmp_path, directory):
    for split in ("train", "val"):
        write_patch_image(tmp_path / split / "images/a.png")
        write_patch_image(tmp_path / split / "images/b.png")
        write_text(tmp_path / split / directory / "a.txt", format_dota_row(BOX))
        write_text(tmp_path / split / directory / "b.txt", "")
    dataset = read_dataset(tmp_path, oriented=True)
    assert get_file_names(dataset) == {"train": ["a.png", "b.png"], "val": ["a.png", "b.png"]}
    assert dataset.split("val").objects.counts.tolist() == [1, 0]


def test_dota_class_may_be_a_number(root):
    write_text(root / "labelTxt/a.txt", format_dota_row(BOX, "7"))
    assert read_dataset(root, oriented=True).classes == ["7"]


def test_format_key_selects_dota_beside_yolo(root):
    WRITERS["yolo"](root)
    write_text(root / "labelTxt/a.txt", format_dota_row(BOX, flag=1))
    write_text(root / "data.yaml", "names: [car]")
    assert [read_dataset(root, oriented=each).format for each in (False, True)] == ["yolo", "yolo"]
    write_text(root / "data.yaml", "format: dota")
    assert read_dataset(root).split("all").ignore.tolist() == [True]


def test_rolabelimg_mixes_both_kinds_of_box_and_rejects_degrees(root):
    write_voc_elements(
        root / "a.xml", format_robndbox(extra="<difficult>1</difficult>"), format_object_element()
    )
    split = read_dataset(root, oriented=True).split("all")
    assert get_boxes(split) == [[50, 40, 40, 10, 0.524], [25, 25, 30, 10, 0]]
    assert split.ignore.tolist() == [True, False]
    write_voc_elements(root / "a.xml", format_robndbox([50, 40, 40, 10, 30]))
    assert "angle in radians" in get_read_error(root)


def test_cvat_subsets_shapes_and_errors(tmp_path):
    write_patch_image(tmp_path / "images/Test/a.png")
    shapes = (
        '<ellipse label="pool" cx="50" cy="40" rx="20" ry="5" rotation="30"/><points label="x" points="1,2"/>'
    )
    file = write_cvat(tmp_path, shapes, 'name="a.png" subset="Test"')
    dataset = read_dataset(file, oriented=True)
    assert (dataset.format, list(dataset.splits), dataset.counts) == ("cvat", ["test"], {"other_shapes": 1})
    np.testing.assert_allclose(dataset.split("test").boxes, [BOX], atol=1e-3)
    write_cvat(tmp_path, CVAT_BOX.replace('"70"', '"7"'))
    assert "image 'a.png', shape 1: a <box> needs" in get_read_error(tmp_path)
    write_text(file, '<annotations><track id="0"/></annotations>')
    assert "video tracks" in get_read_error(tmp_path)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_oriented_box_on_stored_pixels_is_rotated_with_the_image(tmp_path, orientation):
    write_dota_image(tmp_path, "a", [[30, 30, 40, 10, 0.5]], (100, 80))
    shutil.rmtree(tmp_path / "labelTxt")
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.open(path := tmp_path / "images/a.png").copy().save(path, exif=exif)
    size = "<size><width>100</width><height>80</height></size>"
    write_voc_elements(tmp_path / "a.xml", size, format_robndbox([30, 30, 40, 10, 0.5]))
    y, x = np.nonzero(np.asarray(read_image(path))[..., 0] > 127)
    pixels = shapely.multipoints(np.column_stack([x, y]) + 0.5).convex_hull
    assert compute_polygon_iou(to_polygon(read_boxes(tmp_path)[0]), pixels) > 0.9


def test_box_kind_changes_keep_the_images_and_the_stored_split(tmp_path):
    for index in range(5):
        write_dota_image(tmp_path, f"{index}", [[50 + index, 40, 40, 10, 0.5]])
    upright, oriented = (read_dataset(tmp_path, seed=3, oriented=each) for each in (False, True))
    converted = ensure_box_kind(upright, oriented=True)
    assert ensure_box_kind(oriented, oriented=True) is oriented
    assert compute_fingerprint(converted) == compute_fingerprint(oriented) != compute_fingerprint(upright)
    assert compute_fingerprint(ensure_box_kind(oriented, oriented=False)) == compute_fingerprint(upright)
    assert record_split(oriented) == record_split(upright)
    write_dota_image(tmp_path, "0", [[50, 40, 40, 10, -0.5]])  # It has the same hull.
    assert compute_fingerprint(read_dataset(tmp_path, seed=3, oriented=True)) != compute_fingerprint(oriented)


def test_three_forms_of_hit_uav_give_the_same_boxes(shared, tmp_path):
    source, splits = shared / "data/hit_uav_obb/val", {}
    for name in ("labelTxt", "rotate_xml", "labels"):
        for directory in ("images", name):
            shutil.copytree(source / directory, tmp_path / f"{len(splits)}" / directory)
        splits[name] = read_dataset(tmp_path / f"{len(splits)}", oriented=True).split("all")
    native = splits.pop("rotate_xml")
    hulls = native.objects.hulls
    is_inside = ((hulls[:, :2] >= 0) & (hulls[:, 2:] <= (640, 512))).all(1)
    assert len(hulls) == 747
    for name, split in splits.items():
        pairs = zip(split.boxes, native.boxes, strict=True)
        ious = np.array(
            [compute_polygon_iou(to_polygon(first), to_polygon(second)) for first, second in pairs]
        )
        assert ious[is_inside | (name == "labelTxt")].min() > 0.97


def test_label_directory_selects_its_own_format(root):
    WRITERS["yolo"](root)
    WRITERS["dota"](root)
    for oriented in (False, True):
        assert [read_dataset(root / name, oriented=oriented).format for name in ("labelTxt", "labels")] == [
            "dota",
            "yolo",
        ]


def test_stated_upright_box_is_used_unless_oriented(root):
    file = write_voc_elements(
        root / "a.xml",
        format_object_element(extra=format_robndbox().partition("</name>")[2].removesuffix("</object>")),
    )
    assert read_boxes(root, False).tolist() == [[10, 20, 40, 30]]
    np.testing.assert_allclose(read_boxes(root), [BOX], atol=1e-3)
    file.unlink()
    write_coco(root, obb={"angle": 30})
    assert read_boxes(root, False).tolist() == [[10, 20, 40, 30]]
    with pytest.raises(InputError, match=r"annotations\[0\]: its obb is not valid .* radians"):
        read_boxes(root)


@pytest.mark.parametrize("name", ["dota", "rolabelimg"])
def test_format_with_angles_is_preferred_to_upright_yolo(root, name):
    WRITERS[name](root)
    write_text(root / "labels/a.txt", "0 0.5 0.5 0.4 0.4")
    write_text(root / "data.yaml", "names: [car]")
    upright = read_dataset(root)
    assert upright.format == "yolo"
    np.testing.assert_allclose(read_boxes(root), [BOX], atol=1e-3)
    np.testing.assert_allclose(ensure_box_kind(upright, oriented=True).split("all").boxes, [BOX], atol=1e-3)


def test_config_outside_the_dataset_finds_rotate_xml(tmp_path):
    write_patch_image(tmp_path / "uav/train/images/a.png")
    write_voc_elements(tmp_path / "uav/train/rotate_xml/a.xml", format_robndbox())
    config = write_text(tmp_path / "configs/uav.yaml", "path: ../uav\ntrain: train/images")
    np.testing.assert_allclose(read_boxes(config), [BOX], atol=1e-3)


@pytest.mark.parametrize(
    ("config", "expected_ap"),
    [("names: [van, car]", 1), ("names: [van, car]\nformat: yolo", 6 / 11), ("names: [van, auto]", 6 / 11)],
)
def test_dota_protocol_scores_the_dota_files_beside_yolo(tmp_path, config, expected_ap):
    boxes, root = [BOX, [20, 15, 20, 8, 1]], tmp_path / "uav"
    write_patch_image(root / "val/images/a.png")
    write_text(
        root / "val/labels/a.txt", "\n".join(f"1{format_yolo_row(list_corners(x))[1:]}" for x in boxes)
    )
    write_text(root / "val/labelTxt/a.txt", "\n".join(map(format_dota_row, boxes, ["car"] * 2, [0, 1])))
    write_text(root / "data.yaml", config)
    record = {"image_id": "a", "category_id": 1, "obb": list(BOX), "score": 0.9}  # YOLO's category id
    results = write_text(tmp_path / "results.json", json.dumps([record]))
    assert evaluate(results, root, protocol="dota", quiet=True).ap == pytest.approx(expected_ap)
