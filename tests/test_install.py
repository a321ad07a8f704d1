"""The contents of the wheel."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_wheel_contains_every_package_file():
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    packed = {Path(file.distribution_path) for file in builder.recurse_included_files()}
    files = (
        path.relative_to(ROOT / "src") for path in (ROOT / "src" / "assignkit").rglob("*") if path.is_file()
    )
    assert packed == {path for path in files if "__pycache__" not in path.parts}


def test_changelog_starts_with_the_package_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))[0] == version
