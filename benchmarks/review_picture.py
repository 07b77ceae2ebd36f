"""Regenerate docs/review.png: the review page on the synthetic clip, with no patient data."""

import io
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import sync_playwright

import polypsight
from polypsight.media.synthetic import write_synthetic_clip
from polypsight.review.server import serve_review

SCREENSHOT_PATH = Path(__file__).parents[1] / "docs" / "review.png"

with TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
    output_directory = Path(temporary_directory)
    (outcome,) = polypsight.load().predict(write_synthetic_clip(output_directory), output_directory)
    findings = polypsight.read_findings(outcome.folder)
    longest_finding = max(findings, key=lambda finding: finding.frames_seen)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1200, "height": 640})
    page.set_default_timeout(120_000)
    with serve_review(output_directory, polypsight.load) as address:
        page.goto(address)
        page.get_by_role("link", name="drawn-clip.mp4").click()
        page.locator(".card img").nth(findings.index(longest_finding)).click()
        page.wait_for_selector(f"#stage[data-frame='{longest_finding.best_frame}']")
        page.wait_for_function("() => [...document.images].every((image) => image.complete)")
        screenshot = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
# A palette keeps the file small. An octree preserves the UI colours among the many of the mucosa.
palette = screenshot.quantize(256, Image.Quantize.FASTOCTREE, kmeans=3)
screenshot.quantize(palette=palette).save(SCREENSHOT_PATH, optimize=True)
