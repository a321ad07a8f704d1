import numpy as np
import pytest
from PIL import Image, ImageOps

from assignkit.data import read_dataset
from assignkit.data.images import find_images, read_header, read_image
from assignkit.data.readers import geometry
from assignkit.errors import InputError
from tests.data.files import (
    format_object_element,
    get_boxes,
    get_file_names,
    get_read_error,
    write_coco_records,
    write_patch_image,
    write_text,
)


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "RGBA", "LA", "I;16", "F"])
def test_every_mode_becomes_rgb(tmp_path, mode):
    high_depth = {"I;16": np.full((4, 6), 32896, np.uint16), "F": np.full((4, 6), 0.502, np.float32)}
    image = (
        Image.fromarray(high_depth[mode]) if mode in high_depth else Image.new("L", (6, 4), 128).convert(mode)
    )
    image.save(tmp_path / "wrong.jpg", "TIFF" if mode in ("CMYK", "F") else "PNG")
    assert np.array_equal(read_image(tmp_path / "wrong.jpg"), np.full((4, 6, 3), 128))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    path = write_patch_image(tmp_path / f"a.{suffix}", orientation=orientation)
    with Image.open(path) as stored:
        upright = np.asarray(ImageOps.exif_transpose(stored))
    assert np.array_equal(read_image(path), upright)
    assert read_header(path) == (*((100, 80) if orientation >= 5 else (80, 100)), orientation)


@pytest.mark.parametrize("suffix", ["bmp", "gif", "jp2", "ppm", "avif"])
def test_uncommon_formats_are_decoded(tmp_path, suffix):
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip("this Pillow is too old")
    assert read_image(write_patch_image(tmp_path / f"a.{suffix}")).size == (100, 80)


def test_yolo_boxes_are_on_the_upright_image(tmp_path):
    write_patch_image(tmp_path / "a.jpg", (200, 100), orientation=6)
    write_text(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.1")
    split = read_dataset(tmp_path).split("all")
    assert (split[0].size, get_boxes(split)) == ((200, 100), [[40, 90, 60, 110]])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_stored_pixels_are_rotated_with_the_image(tmp_path, orientation):
    path = write_patch_image(tmp_path / "a.png", orientation=orientation)
    dataset = read_dataset(write_coco_records(tmp_path / "val.json", [{"file_name": "a.png"}]))
    assert get_boxes(dataset.split("val")) == [list(read_image(path).getbbox())]
    assert "stated 100x80, found 80x100" in dataset.notes[0]


@pytest.mark.parametrize(
    ("size", "box", "count"),
    [((50, 40), [5, 10, 20, 15], "rescaled"), ((90, 90), [10, 20, 40, 30], "wrong_size")],
)
def test_size_mismatch_is_rescaled_or_counted(tmp_path, size, box, count):
    write_patch_image(tmp_path / "a.jpg", size)
    dataset = read_dataset(write_coco_records(tmp_path / "val.json"))
    assert (get_boxes(dataset.split("val")), dataset.counts) == ([box], {count: 1})


def test_large_splits_are_spot_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(geometry, "MIN_TRUSTED_IMAGE_COUNT", 1)
    monkeypatch.setattr(geometry, "SPOT_CHECK_COUNT", 1)
    write_patch_image(tmp_path / "a.jpg")
    assert "taken as stated" in read_dataset(write_coco_records(tmp_path / "val.json")).notes[0]
    write_patch_image(tmp_path / "a.jpg", orientation=6)
    assert read_dataset(tmp_path).counts == {"turned": 1}


@pytest.mark.parametrize(
    ("min_long_side", "size"), [(None, (400, 800)), (200, (100, 200)), (201, (200, 400))]
)
def test_reduced_jpeg_keeps_min_long_side(tmp_path, min_long_side, size):
    assert (
        read_image(write_patch_image(tmp_path / "a.jpg", (800, 400), orientation=6), min_long_side).size
        == size
    )


@pytest.mark.parametrize("min_long_side", [None, 20])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5])
def test_truncated_image_raises(tmp_path, fraction, min_long_side):
    path = write_patch_image(tmp_path / "a.jpg", (400, 400))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=r"a\.jpg: "):
        read_image(path, min_long_side)


@pytest.mark.parametrize(
    ("label", "text"),
    [("a.txt", "0 0.5 0.5 0.2 0.2"), ("a.xml", f"<annotation>{format_object_element()}</annotation>")],
)
def test_labelled_heic_image_raises_until_it_is_converted(tmp_path, label, text):
    write_text(tmp_path / label, text)
    original = write_text(tmp_path / "a.HEIC", "\0\0\0\x18ftypheic")
    assert get_read_error(tmp_path).startswith(f"{original}: not an image, or one in a format")
    copy = write_patch_image(tmp_path / "a.jpg")
    assert get_file_names(read_dataset(tmp_path))["train"] == ["a.jpg"]
    assert find_images(tmp_path) == [original, copy]


def test_unlabelled_heic_image_is_counted(tmp_path):
    write_patch_image(tmp_path / "a.jpg")
    write_text(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.2")
    write_text(tmp_path / "b.heic", "")
    assert read_dataset(tmp_path).counts == {"no_decoder": 1}


def test_find_images_skips_hidden_files_and_symlink_cycles(tmp_path):
    with pytest.raises(InputError, match="no images"):
        find_images(tmp_path)
    expected = [write_patch_image(tmp_path / "a.b.JPG"), write_patch_image(tmp_path / "sub" / "é.PNG")]
    for other in ("._a.jpg", "__MACOSX/a.jpg", "notes.txt"):
        write_text(tmp_path / other, "")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == expected
    assert find_images(expected[0]) == expected[:1]
