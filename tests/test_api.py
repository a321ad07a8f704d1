"""The manual documents every public name with its actual signature, and no name that does not exist."""

import ast
import inspect
import re
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name

import msgspec
import pytest
import typer

import assignkit as ak
from assignkit.cli import app
from assignkit.runs.config import Config
from tests.manual import (
    DOCS,
    PAGES,
    ROOT,
    get_code_spans,
    get_code_spans_by_block,
    get_relative_path,
    read_page,
)

DOTTED_NAME = re.compile(r"(?:ak|assignkit)((?:\.\w+)+)")
# The items of api.md: a name with its signature, then the code spans of its description.
ENTRIES = {
    head.partition("(")[0]: (head, rest)
    for head, *rest in get_code_spans_by_block(DOCS / "api.md")
    if DOTTED_NAME.match(head)
}
WITHOUT_SIGNATURE = ["ak.Attachment", "ak.InputError", "ak.losses", "ak.ops"]  # users never call these


def resolve_dotted_name(dotted):
    return resolve_name("assignkit" + DOTTED_NAME.match(dotted)[1])


def format_signature(function):
    """Return the signature as the manual writes it: no types, no `self`, and ... for a non-literal default."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=simplify_default(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...").replace("'", '"')


def simplify_default(default):
    is_literal = type(default) in (bool, int, float, str, tuple) or default in (None, inspect.Parameter.empty)
    return default if is_literal else ...


def has_member(cls, name):
    """Return whether `cls` has the attribute or field `name`, or assigns it to `self`."""
    declared = any(name in getattr(base, "__annotations__", ()) for base in cls.__mro__)
    return declared or hasattr(cls, name) or bool(re.search(rf"self\.{name}\b.* = ", inspect.getsource(cls)))


def test_api_page_lists_every_public_name():
    assert sorted(name.removeprefix("ak.") for name in ENTRIES if name.startswith("ak.")) == dir(ak)


def test_type_checking_imports_match_lazy_imports():
    nodes = ast.walk(ast.parse(Path(ak.__file__).read_text()))
    imports = [
        node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("assignkit")
    ]
    targets = {alias.asname: f"{node.module}:{alias.name}" for node in imports for alias in node.names}
    assert sorted(targets) == dir(ak)
    assert all(resolve_name(target) is getattr(ak, name) for name, target in targets.items())


@pytest.mark.parametrize("name", ENTRIES)
def test_documented_signature_and_members_match_the_code(name):
    (head, rest), subject = ENTRIES[name], resolve_dotted_name(name)
    assert head == (name if name in WITHOUT_SIGNATURE else name + format_signature(subject))
    for span in (span for span in rest if span.startswith(".")):
        cls = (
            subject
            if inspect.isclass(subject)
            else inspect.signature(subject, eval_str=True).return_annotation
        )
        member, call, _ = span[1:].partition("(")
        assert has_member(cls, member), span
        assert not call or span == f".{member}{format_signature(getattr(cls, member))}"


def test_toolkit_page_has_the_signature_of_every_primitive():
    documented = get_code_spans(DOCS / "toolkit.md")
    owners = ak.ops, ak.losses, ak.Positives, ak.Assigner, ak.ops.PairView
    public_names = {
        name for module in owners[:2] for name, x in vars(module).items() if not inspect.ismodule(x)
    }
    documented_names = {span.partition("(")[0] for span in documented}
    assert {name for name in public_names - documented_names if not name.startswith("_")} == set()
    for span in documented:
        name, call, _ = span.partition("(")
        if name and call and name != "help":
            functions = [getattr(owner, name) for owner in owners if callable(getattr(owner, name, None))]
            assert span in [name + format_signature(function) for function in functions]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=get_relative_path
)
def test_dotted_names_exist(page):
    for span in get_code_spans(page):
        assert not DOTTED_NAME.match(span) or resolve_dotted_name(span) is not None


def test_every_method_and_weighting_is_documented_with_its_options():
    methods = {name: ak.create_assigner(name) for name in ak.list_methods()}
    weightings = {name: ak.create_method("fcos", weighting=name).weighting for name in ak.list_weightings()}
    for page, entries in [("methods.md", methods), ("weightings.md", weightings)]:
        for name, entry in entries.items():
            for word in [name, *(option.name for option in fields(entry))]:
                assert re.search(rf"[`,]{word}[`=]", read_page(DOCS / page)), f"{page} lacks {word}"


def test_every_command_flag_and_setting_is_documented():
    documented = " ".join(read_page(page) for page in DOCS.rglob("*.md"))
    for name, command in typer.main.get_command(app).commands.items():
        assert f"assignkit {name}" in documented
        for names in ([*option.opts, *option.secondary_opts] for option in command.params):
            assert not names[0].startswith("--") or re.search(rf"({'|'.join(names)})\b(?!-)", documented), (
                names
            )
    for key, value in msgspec.to_builtins(Config()).items():
        for name in value if isinstance(value, dict) else [key]:
            assert re.search(rf"[`.]{name}[`=]", documented), name


def test_architecture_page_names_every_package_and_only_existing_tests():
    documented = get_code_spans(DOCS / "architecture.md")
    layers = [file.parent.name for file in (ROOT / "src" / "assignkit").glob("*/__init__.py")]
    assert set(layers) <= set(documented)
    assert [span for span in documented if "test_" in span and not (ROOT / "tests" / span).exists()] == []
