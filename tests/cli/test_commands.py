import io
import json
import subprocess
import sys

import pytest

from assignkit.cli import main
from assignkit.data.shapes import draw_dataset
from tests.tiny import flags

pytestmark = pytest.mark.usefixtures("skip_metrics_plot")

MARKUP_NAME = r"[/bold] $\x$ :smile: 鱼"
PLUGIN = """
from assignkit.methods.autoassign import AutoAssign
from assignkit.methods.registry import register

@register("mine")
class Mine(AutoAssign):
    temperature: float = 0.5
"""


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output.err if status else json.loads(output.out) if "--json" in arguments else output.out

    return run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = draw_dataset(tmp_path_factory.mktemp("data"), train=8, val=4, size=64)
    for file in directory.glob("annotations/*.json"):
        file.write_text(file.read_text().replace('"ring"', json.dumps(MARKUP_NAME)))
    return directory


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "assignkit", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in process.stdout
    assert not [line for line in process.stderr.splitlines() if line.endswith((" torch", " numpy"))]


def test_check_reports_dataset(cli, data):
    report = cli("check", data, "--json")
    assert (report["images"], report["classes"][0], len(report["first_box"])) == (12, MARKUP_NAME, 4)
    assert MARKUP_NAME in cli("check", data)


def test_name_that_stdout_cannot_encode_is_escaped(cli, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        cli("check", data)
    assert rb"\u9c7c" in stdout.buffer.getvalue()


def test_train_eval_and_predict(cli, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = cli("train", data, "--epochs", 1, "--method", "autoassign:prior=fixed", "--json", *flags())
    run = trained["run"]
    assert (tmp_path / run, trained["steps"]) == (tmp_path / "runs" / "train-1", 2)
    assert "2 epochs" in cli("train", data, "--out", run, "--resume", "--epochs", 2)
    scores = cli("eval", run, data, "--split", "train", "--json", "--save", "results.json")
    assert scores["protocol"] == "COCO" and MARKUP_NAME in scores["per_class"]
    assert json.loads((tmp_path / "results.json").read_text())[0]["image_id"] == 1
    assert MARKUP_NAME in cli("eval", run, data, "--tta")
    prediction = cli("predict", run, data / "val", "--min-score", 0, "--max-detections", 3, "--json")
    assert (
        len(prediction["detections"]) == 12 and len(list((tmp_path / prediction["out"]).glob("*.jpg"))) == 4
    )


def test_plugin_is_imported_only_if_given(cli, data, tmp_path, monkeypatch):
    from assignkit.methods import registry

    plugin, run = tmp_path / "mine.py", tmp_path / "run"
    plugin.write_text(PLUGIN)
    with monkeypatch.context() as patch:
        patch.setattr(registry.METHODS, "entries", dict(registry.METHODS.entries))
        cli("train", data, "--out", run, "--plugin", plugin, "--method", "mine", "--epochs", 1, *flags())
        assert "ap" in cli("eval", run, data, "--plugin", plugin, "--json")
    (run / "mine.py").write_text(PLUGIN)
    message = cli("eval", run, data, status=2)
    assert "Unknown method 'mine'" in message and "--plugin" in message


def test_plugin_error_names_file_and_line(cli, data, tmp_path):
    (tmp_path / "bad.py").write_text("x = 1\nx / 0\n")
    assert "bad.py failed at line 2: ZeroDivisionError" in cli(
        "train", data, "--plugin", tmp_path / "bad.py", status=2
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "nowhere"], "nowhere"),
        (["train", "nowhere"], "nowhere"),
        (["train", ".", "--set", "optim.lrr=1"], "Did you mean 'optim.lr'?"),
        (["train", ".", "--size", "0"], "for size"),
        (["train", ".", "--device", "gpu"], "Unknown device 'gpu'"),
        (["train", ".", "--resume"], "--out"),
        (["train", ".", "--plugin", "none.py"], "none.py is not a file"),
        (["eval", ".", "."], "is not a run directory"),
        (["demo", "--minutes", "-1"], "for minutes"),
    ],
)
def test_invalid_input_exits_with_one_message_and_status_2(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    output = cli(*arguments, status=2)
    assert message in output and output.startswith("Error: ") and output.count("\n") == 1
    assert not list(tmp_path.iterdir())
