"""The manual's examples run, its commands are valid, and its links resolve."""

import json
import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
import typer
from torchvision.models.detection import fcos_resnet50_fpn

import assignkit as ak
from assignkit.analysis.compare.yolo_config import create_yolo_config, is_yolo_model
from assignkit.analysis.experiment_spec import parse_settings, read_entries
from assignkit.cli import app, main
from assignkit.cli.options import collect_settings
from assignkit.data.shapes import draw_dataset
from assignkit.methods.registry import METHODS
from assignkit.runs.settings import merge_settings
from assignkit.training.defaults import resolve_config
from tests.manual import (
    DOCS,
    PAGES,
    ROOT,
    first_example,
    get_anchors,
    get_code_blocks,
    get_links,
    get_relative_path,
    read_page,
)
from tests.scenes import make_scene, with_outputs
from tests.tiny import TINY, flags

SHORT_TRAINING = TINY | {"steps": 2, "epochs": None, "minutes": None}
# The pages whose first example another test runs, and the call with which it loads the example.
TESTED_ELSEWHERE = {
    "export.md": 'first_example("export.md")',
    "hosts/mmdet.md": 'first_example("hosts/mmdet.md")',
    "hosts/torchvision.md": 'run_example("torchvision")',
    "hosts/transformers.md": 'run_example("transformers")',
    "hosts/ultralytics.md": 'run_example("ultralytics")',
}


def get_examples(page):
    examples = get_code_blocks(page, "python", "py")
    return examples[1:] if page in [DOCS / name for name in TESTED_ELSEWHERE] else examples


def get_command_lines(page):
    """Return the arguments of each `assignkit` command in the shell blocks of `page`."""
    script = "".join(get_code_blocks(page, "sh", "bash", "shell")).replace("\\\n", "")
    return re.findall(r"(?:^ *|-m |&& )assignkit +(.*?)(?= &&| [#|>]|$)", script, re.MULTILINE)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    data = draw_dataset(directory / "DATA", train=8, val=4, size=96)
    shutil.copytree(data / "val", directory / "photos")
    ak.train(data, directory / "RUN", quiet=True, **SHORT_TRAINING)
    shutil.copytree(directory / "RUN", directory / "previous" / "runs" / "first")
    return directory


@pytest.fixture
def working_directory(template_directory, tmp_path, monkeypatch):
    """Change to a directory with the examples' DATA, RUN and photos/, and restore the method registry afterward."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))
    monkeypatch.setattr(METHODS, "entries", dict(METHODS.entries))


@pytest.fixture(scope="module")
def example_variables():
    """The model and tensors that code fragments use without defining them."""
    scene = make_scene()
    scene = with_outputs(scene, logits=torch.full((*scene.shape, 80), -4.0))
    model = fcos_resnet50_fpn(weights_backbone=None, num_classes=3)
    parts = {name: getattr(scene, name) for name in ("objects", "priors", "predictions")}
    return {"model": model, "scene": scene, **parts}


def with_short_training(function, **limits):
    return lambda *arguments, **keywords: function(*arguments, **keywords | SHORT_TRAINING | limits)


@pytest.mark.parametrize("page", [page for page in PAGES if get_examples(page)], ids=get_relative_path)
def test_examples_run(page, working_directory, example_variables, monkeypatch):
    monkeypatch.setattr(ak, "train", with_short_training(ak.train))
    monkeypatch.setattr(ak, "compare", with_short_training(ak.compare, seeds=2))
    has_imports = re.search("^(import|from) ", get_examples(page)[0], re.MULTILINE)
    names = example_variables | ({} if has_imports else {"ak": ak})
    for number, example in enumerate(get_examples(page), 1):
        exec(compile(example, f"{get_relative_path(page)}, example {number}", "exec"), names)


def test_excluded_examples_are_run_by_other_tests():
    others = "".join(read_page(file) for file in ROOT.glob("tests/*/*.py"))
    assert [page for page, call in TESTED_ELSEWHERE.items() if call not in others] == []


def test_example_losses_produce_gradients():
    exec(first_example("library.md"), names := {})
    assert names["logits"].grad.abs().sum() > 0
    exec(first_example("weightings.md"), names := {})
    assert names["loss"].network.output.bias.abs().sum() > 0


def test_toolkit_example_method_works_in_commands_and_attach(working_directory, capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*arguments, "--json"])
        return json.loads(capsys.readouterr().out)

    Path("best_guess.py").write_text(first_example("toolkit.md"))
    (line,) = get_command_lines(DOCS / "toolkit.md")
    assert run_command(*shlex.split(line), "--out", "own", *flags(steps=2))["skipped_steps"] == 0
    assert "best-guess:topk=5" in Path("own/config.yaml").read_text()
    assert "loss.bbox" in Path("own/metrics.csv").read_text()
    assert run_command("audit", "DATA", "--methods", "best-guess")["methods"]["best-guess"]["positives"] > 0
    assert "best-guess" in run_command("inspect", "RUN", "--methods", "best-guess")["methods"]["dense"]
    model = fcos_resnet50_fpn(weights_backbone=None, num_classes=3)
    assert ak.attach(model, "best-guess", topk=3).loss.method.topk == 3


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in get_command_lines(page)}))
def test_command_line_is_valid(line, template_directory, monkeypatch):
    monkeypatch.chdir(template_directory / "previous")  # `--weights` reads the settings of its run.
    assert "[" not in re.sub("'.*?'|\".*?\"", "", line), "zsh takes brackets without quotes for a pattern"
    name, *arguments = shlex.split(line)
    parsed = typer.main.get_command(app).commands[name].make_context(name, arguments)
    parameters = parsed.params
    settings = {}
    if name == "compare":  # It also accepts yolo.* settings.
        settings, parameters["overrides"] = parse_settings(parameters["overrides"] or ()), None
    if "overrides" in parameters:
        settings = collect_settings(parsed) | settings
    if is_yolo_model(settings.get("model")):
        for entry in read_entries(parameters["methods"]).values():
            create_yolo_config(settings | entry, {"size": 640})
        return
    if name in ("train", "demo", "compare") and not parameters["plugins"]:
        resolve_config(merge_settings(None, settings))
    if parameters.get("methods") and not parameters["plugins"]:
        for entry in read_entries(parameters["methods"]).values():
            resolve_config(entry)


def get_local_links(page):
    """Return the file and the anchor of each link within the repository."""
    urls = (urlsplit(link) for link in get_links(page))
    return [
        ((page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment)
        for url in urls
        if not url.scheme
    ]


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_links_and_named_files_exist(page):
    for file, anchor in get_local_links(page):
        assert file.exists() and file.is_relative_to(ROOT), file
        assert not anchor or anchor in get_anchors(file), f"{get_relative_path(file)}#{anchor}"
    for name in re.findall(
        r"(?<![\w/])(?:benchmarks|docs|src|tests)/[\w/.-]+\.(?:py|sh|txt|zip)\b", read_page(page)
    ):
        assert (ROOT / name).is_file(), name


def test_every_page_is_reachable_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {file for file, _ in get_local_links(page) if file in PAGES} - set(reached)
    assert sorted(reached) == PAGES
