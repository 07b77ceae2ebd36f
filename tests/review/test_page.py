"""End-to-end tests of the review page in Chromium."""

import re
from fractions import Fraction

import numpy as np
import pytest
from playwright.sync_api import expect
from review.scenes import (
    TRACKS,
    VIEW,
    create_white_pixel_detector,
    draw_screen,
    get_jumping_box,
    write_results,
    write_scene,
)

from polypsight.formats.decisions import read_review
from polypsight.formats.inputs import Settings
from polypsight.media.images import write_image
from polypsight.review.server import serve_review

MARKUP = "<img src=x onerror=alert(1)>"
# Records, for each drawn frame, the xyxy bounds of the white square and of its outline (without
# the label above it), in frame pixels.
RECORD_BOUNDS_SCRIPT = """([left, top, width]) => {
  const canvas = document.getElementById("stage");
  window.drawnFrames = [];
  new MutationObserver(() => {
    if (!canvas.dataset.frame) return;
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const findBounds = (isMatch, firstRow = 0) => {
      const bounds = [Infinity, Infinity, -1, -1];
      for (let index = firstRow * canvas.width; index < data.length / 4; index++) {
        const offset = 4 * index;
        if (!data[offset + 3] || !isMatch(data[offset], data[offset + 1], data[offset + 2])) {
          continue;
        }
        const [x, y] = [index % canvas.width, Math.floor(index / canvas.width)];
        bounds[0] = Math.min(bounds[0], x), bounds[1] = Math.min(bounds[1], y);
        bounds[2] = Math.max(bounds[2], x), bounds[3] = Math.max(bounds[3], y);
      }
      return bounds;
    };
    const image = findBounds(() => true);
    const square = findBounds((r, g, b) => Math.min(r, g, b) > 200);
    const outline = findBounds((r, g, b) => r < 60 && g > 200 && b > 200, square[1] - 4);
    const scale = width / (image[2] - image[0]);
    const toFramePixels = (box) =>
      box.map((value, index) => (value - image[index % 2]) * scale + [left, top][index % 2]);
    drawnFrames.push([Number(canvas.dataset.frame), toFramePixels(square), toFramePixels(outline)]);
  }).observe(canvas, { attributeFilter: ["data-frame"] });
}"""


def expect_frame(page, frame):
    expect(page.locator("#stage")).to_have_attribute("data-frame", str(frame))


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def click_timeline(page, fraction):
    box = page.locator("#track").bounding_box()
    page.mouse.click(box["x"] + fraction * box["width"], box["y"] + 15)


def expect_cards(page, *titles):
    expect(page.locator("#cards h3")).to_have_text([re.compile(title) for title in titles])


def open_clip(page, client):
    page.goto(f"{client.address}#{client.open_tab().id}")
    expect_frame(page, 5)


def test_playback_verdicts_reload_and_report(result_directory, client, page):
    page.goto(client.address)
    expect(page.locator("#rows")).to_contain_text("3 to review")
    page.get_by_role("link", name="clip.mp4").click()
    expect_frame(page, 5)
    first_card = page.locator(".card").first
    expect(first_card).to_contain_text(re.compile(r"0:00.2 . 0:00.5.*90%.*neoplastic"))
    expect(first_card.locator("img")).to_have_js_property("naturalWidth", VIEW.width)

    press_keys(page, "p")
    expect_frame(page, 14)
    click_timeline(page, 52.5 / 60)
    press_keys(page, "Space")
    expect_frame(page, 59)
    expect(page.locator("#play")).to_have_text("Play")
    click_timeline(page, 57.5 / 60)
    expect_frame(page, 57)
    expect(page.locator("#notice")).to_have_text("Blurred")
    press_keys(page, "Shift+ArrowLeft", "ArrowLeft")
    expect_frame(page, 31)
    first_card.click()
    expect_frame(page, 5)

    press_keys(page, "a", "r", "n")  # without a delay, each key must apply to the next finding
    page.keyboard.type(MARKUP)
    press_keys(page, "Enter")
    expect(page.locator(".note")).to_have_text(MARKUP)
    page.wait_for_url("**/45")
    page.reload()
    expect_frame(page, 45)
    expect_cards(page, "#1.*Accepted", "#2.*Rejected", "#3.*Unreviewed")
    press_keys(page, "a")
    expect(page.locator("#progress")).to_have_text("3 of 3 reviewed")

    with page.expect_popup() as popup:
        page.get_by_role("link", name="Report").click()
    report = popup.value
    expect(report.locator("body")).to_contain_text(MARKUP)
    expect(report.locator("body")).to_contain_text("rejected", ignore_case=True)
    expect(report.locator("img").first).to_have_js_property("naturalWidth", VIEW.width)
    assert "clip.mp4" not in report.content()
    page.get_by_role("link", name="Recordings").click()
    expect(page.locator("#rows")).to_contain_text("2 accepted, 1 rejected")


def test_split_merge_missed_box_polyp_free_and_undo(result_directory, client, page):
    open_clip(page, client)
    press_keys(page, "ArrowDown", "ArrowRight", "ArrowRight", "s")
    expect_cards(page, "#1", "#2a", "#2b", "#3")
    expect(page.locator(".selected h3")).to_contain_text("#2b")
    press_keys(page, "m", "ArrowDown", "Enter")
    expect_cards(page, "#1", "#2a", r"#2b\+3")

    press_keys(page, "Home")
    expect_frame(page, 0)
    press_keys(page, "b", "ArrowRight", "Shift+ArrowDown", "n")
    page.keyboard.type("flat")
    press_keys(page, "Enter", "Enter")
    expect(page.locator(".card.missed")).to_contain_text("flat")
    press_keys(page, "ArrowRight")
    expect_frame(page, 1)
    press_keys(page, "b")
    bounds = page.locator("#stage").bounding_box()
    centre = bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2
    page.mouse.move(*centre)
    page.mouse.down()
    page.mouse.move(centre[0] - bounds["height"] / 4, centre[1] + bounds["height"] / 4)
    page.mouse.up()
    press_keys(page, "f", "ArrowRight", "ArrowRight", "f")
    expect(page.locator("#position")).to_contain_text("polyp-free")
    review = read_review(result_directory)
    assert [(missed.frame, missed.box) for missed in review.missed] == [
        (0, (186, 78, 36, 40)),
        (1, (156, 96, 44, 44)),
    ]
    assert review.polyp_free == {2, 3}

    press_keys(page, *"zzzzz")
    expect_cards(page, "#1", "#2", "#3")
    expect(page.locator("#undo")).to_be_disabled()


def test_verdict_applies_to_finding_in_current_frame(result_directory, client, page):
    open_clip(page, client)
    click_timeline(page, 50.5 / 60)
    press_keys(page, "r")
    expect_cards(page, "Unreviewed", "Unreviewed", "Rejected")


def test_page_updates_after_other_tab_decision_and_rerun(
    result_directory, clip, output_directory, client, page
):
    open_clip(page, client)
    client.open_tab().apply_edit("verdict", "1", status="rejected")
    expect_cards(page, "Rejected", "Unreviewed", "Unreviewed")
    write_results(clip, output_directory, {1: TRACKS[2]})
    expect_cards(page, "#1.*Unreviewed")
    expect(page.locator("#warning")).to_contain_text("1 earlier decision no longer matching")
    expect(page.locator(".unmatched")).to_contain_text("Rejected, 0:00.2")


def test_failed_save_is_reported(result_directory, output_directory, page):
    with serve_review(output_directory, create_white_pixel_detector) as url:
        page.goto(url)
        page.get_by_role("link", name="clip.mp4").click()
        expect_frame(page, 5)
    press_keys(page, "a")
    expect(page.locator("#saved")).to_have_text("Not saved")
    expect(page.locator("#offline")).to_be_visible()
    expect_cards(page, *["Unreviewed"] * 3)


@pytest.mark.parametrize(
    "timing",
    [{"rate": Fraction(30000, 1001)}, {"ticks": np.cumsum([0, *[17, 120, 33] * 9]).tolist()}],
    ids=["29.97", "variable"],
)
def test_outlines_align_with_their_frame(timing, tmp_path, output_directory, client, page):
    clip = write_scene(tmp_path / "clip.mp4", get_jumping_box, 28, options={"g": "8"}, **timing)
    create_white_pixel_detector().predict(clip, output_directory, Settings(temporal=False))
    page.set_viewport_size({"width": 900, "height": 560})
    page.goto(f"{client.address}#{client.open_tab().id}/0")
    expect_frame(page, 0)
    page.evaluate(RECORD_BOUNDS_SCRIPT, VIEW)
    times = timing.get("ticks") or [1001 * index / 30 for index in range(28)]
    for frame in (22, 13, 19):  # before playback fills the cache, so the server must seek
        click_timeline(page, (times[frame] + times[frame + 1]) / 2 / (times[-1] * 28 / 27))
        expect_frame(page, frame)
    press_keys(page, "Home")
    expect_frame(page, 0)
    press_keys(page, "Space")
    expect_frame(page, 27)
    drawn_frames = page.evaluate("drawnFrames")
    assert [frame for frame, *_ in drawn_frames][-28:] == list(range(28))
    for frame, square, outline in drawn_frames:
        assert np.abs(np.subtract([square, outline], get_jumping_box(frame).edges)).max() < 7, frame


def test_stills_gallery_escapes_file_names(tmp_path, output_directory, client, page):
    (stills := tmp_path / "stills").mkdir()
    for index, name in enumerate(["1", f"2 {MARKUP}", "3"]):
        write_image(
            stills / f"{name}.png", draw_screen(get_jumping_box(index) if index == 1 else None)
        )
    (stills / "4.png").write_text("broken")
    result_directory = write_results(stills, output_directory, {1: [1]}, get_jumping_box)
    page.goto(f"{client.address}#{client.open_tab('stills').id}")
    tiles = page.locator(".tile")
    expect(tiles).to_contain_text(["No finding", MARKUP, "No finding", "unreadable"])
    tiles.nth(1).click()
    expect_frame(page, 1)
    press_keys(page, "a", "ArrowRight")
    expect_frame(page, 2)
    press_keys(page, "r", "f", "g")  # this frame has no finding to reject
    expect(tiles).to_contain_text(["No finding", "1 accepted", "polyp-free", "unreadable"])
    assert read_review(result_directory).polyp_free == {2}


def test_dropped_file_is_analysed_and_opened(clip, client, page):
    page.goto(client.address)
    expect(page.locator("#totals")).to_contain_text("no results")
    page.evaluate(
        """(bytes) => {
          const dataTransfer = new DataTransfer();
          dataTransfer.items.add(new File([new Uint8Array(bytes)], "Jörg & 50%.mp4"));
          document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        list(clip.read_bytes()),
    )
    page.locator(".job.done").get_by_role("link", name="Review").click()
    expect(page.locator("#name")).to_have_text("Jörg & 50%.mp4")
    expect(page.locator("#stage")).to_have_attribute("data-frame", re.compile(r"\d"))


def test_display_shortcuts_tooltip_and_mark_removal(result_directory, client, page):
    open_clip(page, client)
    press_keys(page, "h", "o", "x")
    expect(page.locator("#candidates")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#warning")).to_contain_text("Outlines are hidden")
    expect(page.locator("#speed")).to_have_text("2×")  # noqa: RUF001
    press_keys(page, "o", "?")
    expect(page.locator("#help")).to_contain_text("Undo the last decision")
    press_keys(page, "Escape")

    click_timeline(page, 37.5 / 60)
    expect_frame(page, 37)
    page.locator("#track").hover(position={"x": 1, "y": 15})
    expect(page.locator("#track")).to_have_attribute("title", "0:00.0")
    press_keys(page, "m")
    expect(page.locator("#prompt")).to_contain_text("Merge #1")
    press_keys(page, "Escape")
    expect(page.locator("#prompt")).to_be_hidden()

    press_keys(page, "f", "ArrowRight", "f")
    page.locator(".mark").get_by_role("button", name="Remove").click()
    expect(page.locator(".mark")).to_have_count(0)
    assert not read_review(result_directory).polyp_free
