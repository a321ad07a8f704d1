"""What a command's process prints at exit."""

import pytest

import assignkit as ak
from tests.small_datasets import SETTINGS, run_command, write_coco_dataset

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")


@pytest.mark.slow
def test_command_stderr_has_no_leak_report(tmp_path):
    data = write_coco_dataset(tmp_path / "data")
    process = run_command("eval", ak.train(data, tmp_path / "run", steps=1, **SETTINGS).run, data)
    assert process.returncode == 0, process.stderr
    assert [line for line in process.stderr.splitlines() if "nanobind" in line] == []
