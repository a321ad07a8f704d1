"""Oversized or randomly corrupted input raises `InputError`, and no other exception."""

import json
import os
import random
import re
import struct
import zlib
from contextlib import suppress

import pytest

from assignkit.data import read_dataset
from assignkit.data.check import check
from assignkit.data.images import read_header
from assignkit.data.proposals import load_proposals
from assignkit.errors import InputError
from tests.data.files import (
    format_object_element,
    get_read_error,
    write_coco_records,
    write_patch_image,
    write_text,
)


@pytest.mark.parametrize(
    ("name", "start", "megabytes"),
    [("val.json", "{", 16_000), ("a.xml", "<annotation>", 16), ("data.yaml", "", 2), ("a.txt", "", 500)],
)
def test_oversized_file_raises(tmp_path, name, start, megabytes):
    write_patch_image(tmp_path / "a.jpg")
    os.truncate(write_text(tmp_path / name, start), megabytes * 10**6 + 1)  # A sparse file.
    assert re.search(f"{name}: .* exceeds the limit of {megabytes:,} MB", get_read_error(tmp_path))


def test_oversized_image_raises(tmp_path):
    content = bytearray(write_patch_image(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="exceeds the limit of 178,956,970 pixels"):
        read_header(tmp_path / "a.png")


def test_yaml_alias_and_xml_entity_expansion_is_limited(tmp_path):
    def create_nested_aliases(levels):
        return "n0: &n0 [x]\n" + "".join(f"n{n + 1}: &n{n + 1} [{f'*n{n}, ' * 9}]\n" for n in range(levels))

    long_list = f"a: &a [{'x' * 10**4}]\nb: [{'*a, ' * 201}]\n"
    for text in (create_nested_aliases(7), long_list, "a: &a [*a]\n"):
        assert "aliases exceed the expansion limit" in get_read_error(
            write_text(tmp_path / "data.yaml", text + "nc: 1")
        )
    for key in ("path", "train", "names", "nc"):
        message = get_read_error(write_text(tmp_path / "data.yaml", create_nested_aliases(4) + f"{key}: *n4"))
        assert re.search(rf"`(\$\.)?{key}", message) and len(message) < 500
    entity = f'<!DOCTYPE annotation [<!ENTITY e "{"x" * 10**5}">]><annotation>{"&e;" * 90}</annotation>'
    assert "declares entities" in get_read_error(write_text(tmp_path / "a.xml", entity))


@pytest.mark.parametrize(("name", "start"), [("val.json", '{"info": '), ("data.yaml", "names: ")])
def test_deep_nesting_raises(tmp_path, name, start):
    write_text(tmp_path / name, start + "[" * 200_000)
    assert "not valid" in get_read_error(tmp_path)


REPLACEMENT_TOKENS = [
    *[
        "",
        "-1",
        "0",
        "0.5",
        "1e308",
        "-1e308",
        "1e999",
        "nan",
        "9" * 30,
        "9" * 5000,
        "null",
        "true",
        "²",
        "٣",
        "\0",
    ],
    *[
        '""',
        '"x"',
        '"\\u0000"',
        '"nan"',
        '"inf"',
        "[]",
        "{}",
        "[[]]",
        ".",
        "..",
        "x" * 300,
        "\n",
        "a.png",
        "&",
        "<",
    ],
]
RLE_ANNOTATIONS = [
    {"segmentation": {"size": [80, 100], "counts": counts}} for counts in ([820, 10, 7170], "di0:RP7")
]
ROTATED_ANNOTATION = {
    "segmentation": [[1, 2, 30, 2, 9, 40]],
    "area": 5,
    "attributes": {"occluded": False, "rotation": 5},
}
ROTATION = "<attributes><attribute><name>rotation</name><value>9</value></attribute></attributes>"
SAMPLES = {
    "x.json": None,
    "a.xml": "<annotation><filename>a.png</filename><size><width>100</width><height>80</height></size>"
    f"{format_object_element(extra=ROTATION)}</annotation>",
    "a.txt": "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.5 0.1 0.3 0.6",
    "data.yaml": "path: .\ntrain: train.txt\nval: [.]\nnc: 2\nnames: {0: cat, 1: dog}",
    "train.txt": "./a.png",
    "faces_bbx_gt.txt": "a.png\n2\n1 2 30 40 0 0 0 1 0 0\n5 5 9 9",
    "results.txt": json.dumps(
        [{"image_id": 1, "bbox": [1, 2, 30, 40], "score": 0.5, **n} for n in ({}, {"file_name": "a.png"})]
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLES)
def test_randomly_corrupted_file_is_read_or_raises_input_error(tmp_path, name):
    write_patch_image(tmp_path / "a.png")
    if name in ("data.yaml", "train.txt", "results.txt"):
        write_text(tmp_path / "a.txt", SAMPLES["a.txt"])
        write_text(tmp_path / "train.txt", SAMPLES["train.txt"])
    file, rng = tmp_path / name, random.Random(0)
    text = (
        SAMPLES[name]
        or write_coco_records(
            file, [{"file_name": "a.png"}], [*RLE_ANNOTATIONS, ROTATED_ANNOTATION]
        ).read_text()
    )

    def read_all():
        check(tmp_path)
        if name == "results.txt":
            load_proposals(read_dataset(tmp_path), [file])

    write_text(file, text)
    read_all()
    for _ in range(int(os.environ.get("ASSIGNKIT_FUZZ", 60))):
        parts = re.split(r'("[^"]*"|[\w.]+)', text)
        for _ in range(rng.randint(1, 2)):
            parts[rng.randrange(1, len(parts), 2)] = rng.choice(REPLACEMENT_TOKENS)
        write_text(file, "".join(parts))
        with suppress(InputError):
            read_all()
