"""The commands of docs/published.md are valid."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from assignkit.cli import main
from assignkit.data import read_dataset
from assignkit.runs.settings import merge_settings
from assignkit.training.defaults import resolve_config
from tests.data.files import (
    get_file_names,
    write_coco_records,
    write_patch_image,
    write_text,
    write_voc_elements,
)

PAGE = (Path(__file__).parents[2] / "docs" / "published.md").read_text(encoding="utf-8")
COMMANDS = re.findall("^assignkit (train .*)", PAGE.replace("\\\n", ""), re.MULTILINE)
VARIANT_COMMANDS = [
    f"train coco --preset paper {flags}" for flags in re.findall(r"^\| `(--.*?)`", PAGE, re.MULTILINE)
]


@pytest.mark.parametrize("command", COMMANDS + VARIANT_COMMANDS)
def test_documented_command_resolves_to_paper_settings(command, monkeypatch):
    def train(data, out, *, config, resume, started, **settings):
        raise SystemExit(resolve_config(merge_settings(config, settings)))

    monkeypatch.setattr("assignkit.training.train.train", train)
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(command))
    config = stop.value.code
    assert (config.batch_size, config.max_size) == (16, 1333)
    expected_steps = 18_000 if " voc " in command else 135_000 if "--method mal" in command else None
    assert (config.steps, config.epochs) == (expected_steps, None if expected_steps else 12)


def test_documented_voc_layout_is_read(tmp_path):
    for year, lists in (("2007", {"trainval": "a", "test": "b"}), ("2012", {"trainval": "c"})):
        for split, stem in lists.items():
            root = tmp_path / "VOCdevkit" / f"VOC{year}"
            write_patch_image(root / "JPEGImages" / f"{stem}.jpg")
            write_voc_elements(root / "Annotations" / f"{stem}.xml")
            write_text(root / "ImageSets" / "Main" / f"{split}.txt", stem)
    subprocess.run(["sh", "-c", re.search("(?s)for year.*?(?=```)", PAGE)[0]], cwd=tmp_path, check=True)
    assert get_file_names(read_dataset(tmp_path / "voc")) == {"train": ["a.jpg", "c.jpg"], "val": ["b.jpg"]}


def test_documented_objects365_layout_is_read(tmp_path):
    for split in ("train", "val"):
        write_patch_image(tmp_path / split / "patch0" / f"{split}.jpg")
        write_coco_records(
            tmp_path / f"zhiyuan_objv2_{split}.json", [{"file_name": f"images/v1/patch0/{split}.jpg"}]
        )
    assert get_file_names(read_dataset(tmp_path)) == {"train": ["train.jpg"], "val": ["val.jpg"]}
