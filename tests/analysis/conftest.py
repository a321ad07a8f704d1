import shutil

import pytest

import assignkit as ak
from assignkit.data.shapes import draw_dataset
from tests.analysis.datasets import QUIET_SETTINGS, add_markup_names


@pytest.fixture(scope="module", autouse=True)
def disable_training_plots():
    """A run's plot takes longer to draw than these runs take to train."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("assignkit.training.trainer.plot_history", lambda *_: None)
        yield


@pytest.fixture(scope="session")
def markup_data(tmp_path_factory):
    return add_markup_names(draw_dataset(tmp_path_factory.mktemp("markup_data"), train=8, val=4, size=64))


@pytest.fixture(scope="session")
def run(markup_data, tmp_path_factory):
    return ak.train(markup_data, tmp_path_factory.mktemp("run"), steps=4, eval_every=0, **QUIET_SETTINGS).run


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("install chromium to test the reports")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def open_report(browser):
    """Opens a report offline. The test fails on any console message, script error, request or injected code."""
    context, problems = browser.new_context(offline=True, viewport={"width": 1240, "height": 900}), []
    page = context.new_page()
    page.set_default_timeout(90_000)  # A loaded machine starts the first renderer slowly.
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))

    def open_page(path):
        allowed = ("data:", path.as_uri())
        page.on("request", lambda request: request.url.startswith(allowed) or problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    assert not problems
    assert page.evaluate("window.broken") is None and not page.locator("img[src=x]").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 1240
    context.close()
