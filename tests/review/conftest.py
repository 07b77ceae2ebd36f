import shutil

import pytest
from review.client import Client
from review.scenes import create_white_pixel_detector, write_results, write_scene

from polypsight.review.server import serve_review


@pytest.fixture(scope="session")
def source_clip(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene") / "clip.mp4", options={"g": "12"})


@pytest.fixture
def clip(source_clip, tmp_path):
    return shutil.copy(source_clip, tmp_path / "clip.mp4")


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def result_directory(clip, output_directory):
    """Results for `clip`, with three findings."""
    return write_results(clip, output_directory)


@pytest.fixture
def client(output_directory):
    with serve_review(output_directory, create_white_pixel_detector) as url:
        yield Client(url)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A laptop-sized page. A script error, CSP violation or external request fails the test."""
    errors = []

    def record_external_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "http://localhost:", "data:", "blob:")):
            errors.append(request.url)

    def record_csp_violation(message):
        if "Content Security" in message.text:
            errors.append(message)

    with browser.new_context(viewport={"width": 1366, "height": 700}) as context:
        context.set_default_timeout(30_000)
        context.on("request", record_external_request)
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("console", record_csp_violation)
        yield context.new_page()
    assert not errors
