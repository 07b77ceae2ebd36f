"""Decisions through the server: saved immediately, and never lost or misapplied."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from review.client import Client
from review.scenes import TRACKS, create_white_pixel_detector, write_results
from support import run_command

from polypsight import Settings
from polypsight.formats.decisions import read_decisions, read_review


@contextmanager
def start_server_process(output_directory):
    """Run `polypsight review` in a subprocess, yield its client, and kill it on exit."""
    arguments = [sys.executable, "-m", "polypsight", "review", str(output_directory)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield Client(server.stdout.readline().strip())
        finally:
            server.kill()


def test_decisions_persist_after_server_kill_and_results_are_unchanged(
    result_directory, output_directory
):
    results = {path: path.read_bytes() for path in result_directory.rglob("*") if path.is_file()}
    with start_server_process(output_directory) as client:
        assert client.address.startswith("http://127.0.0.1:")
        tab = client.open_tab()
        tab.apply_edit("verdict", "1", status="accepted")
        tab.apply_edit("note", "1", text=" 6 mm, größer? ")
        tab.apply_edit("split", "2", frame=28)
        tab.apply_edit("merge", "2b", other=tab.get_key("3"))
        tab.apply_edit("verdict", "2a", status="rejected")
        tab.apply_edit("missed", frame=40, box=[80, 50, 40, 30])
        tab.apply_edit("polyp_free", frame=41, last_frame=18)
    review = read_review(result_directory)
    assert [(finding.label, finding.status, finding.notes) for finding in review.findings] == [
        ("1", "accepted", ["6 mm, größer?"]),
        ("2a", "rejected", []),
        ("2b+3", "unreviewed", []),
    ]
    assert review.missed[0].box == (96, 50, 24, 30)  # clipped to the field of view
    assert review.polyp_free == {*range(18, 28), *range(35, 40), 41}
    assert all(path.read_bytes() == content for path, content in results.items())


def test_undo_reverts_decisions_in_reverse_order(result_directory, client):
    tab, previous_states = client.open_tab(), []
    for action, label, fields in [
        ("verdict", "1", {"status": "rejected"}),
        ("split", "2", {"frame": 25}),
        ("note", "2b", {"text": "flat"}),
        ("missed", None, {"frame": 0, "box": [100, 20, 9, 9]}),
    ]:
        previous_states.append(tab.state | {"version": None})
        tab.apply_edit(action, label, **fields)
    while previous_states:
        tab.apply_edit("undo", id=tab.state["last"]["id"])
        assert tab.state | {"version": None} == previous_states.pop()


def test_two_tabs_combine_edits_and_stale_edit_returns_409(result_directory, client):
    first_tab, second_tab = client.open_tab(), client.open_tab()
    first_tab.apply_edit("verdict", "1", status="accepted")
    second_tab.apply_edit("verdict", "3", status="rejected")
    assert second_tab.get_statuses() == {"1": "accepted", "2": "unreviewed", "3": "rejected"}
    assert client.send_request(second_tab.path, known=second_tab.state["version"]).status == 204
    assert client.send_request(first_tab.path, known=first_tab.state["version"]).status == 200
    first_tab.apply_edit("split", "2", frame=30)
    response = second_tab.post_edit("verdict", "2", status="rejected")
    assert (response.status, "another tab" in response.text) == (409, True)
    assert len(read_decisions(result_directory)) == 3


def test_concurrent_servers_lose_no_decisions(result_directory, output_directory, client):
    with start_server_process(output_directory) as second, ThreadPoolExecutor(4) as pool:
        tabs = client.open_tab(), second.open_tab()
        list(pool.map(lambda n: tabs[n % 2].post_edit("note", "1", text=str(n)).json(), range(24)))
    assert sorted(map(int, read_review(result_directory).findings[0].notes)) == list(range(24))


def test_decisions_persist_after_predict_rerun(clip, output_directory, client):
    detector = create_white_pixel_detector()
    (first,) = detector.predict(clip, output_directory)
    tab = client.open_tab()
    tab.apply_edit("verdict", tab.state["findings"][0]["label"], status="accepted")
    expected_statuses = tab.get_statuses()
    (second,) = detector.predict(clip, output_directory, Settings(masks=True))
    assert second.folder == first.folder
    assert tab.post_edit("note", next(iter(expected_statuses)), text="late").status == 409
    assert (tab.refresh_state()["unmatched"], tab.get_statuses()) == ([], expected_statuses)


def test_rerun_with_new_track_ids_keeps_decisions_and_lists_unmatched(
    result_directory, clip, output_directory, client
):
    tab = client.open_tab()
    tab.apply_edit("verdict", "1", status="rejected")
    tab.apply_edit("verdict", "2", status="accepted")
    write_results(clip, output_directory, {1: TRACKS[2], 2: TRACKS[3]})
    (unmatched,) = tab.refresh_state()["unmatched"]
    assert tab.get_statuses() == {"1": "accepted", "2": "unreviewed"}
    assert (unmatched["status"], unmatched["first"], unmatched["last"]) == ("rejected", 5, 14)
    assert client.get_listing()["recordings"][0]["unmatched"] == 1
    write_results(clip, output_directory)
    assert (tab.refresh_state()["unmatched"], tab.get_statuses()["1"]) == ([], "rejected")


def test_invalid_edits_are_rejected_with_a_message(result_directory, client):
    tab = client.open_tab()
    for message, action, label, fields in [
        ("To split", "split", "1", {"frame": 5}),
        ("two different", "merge", "1", {"other": tab.get_key("1")}),
        ("no frame 60", "missed", None, {"frame": 60, "box": [100, 20, 9, 9]}),
        ("within the field of view", "missed", None, {"frame": 0, "box": [10, 20, 60, 40]}),
        ("no frame -1", "polyp_free", None, {"frame": 3}),
        ("status", "verdict", "1", {"status": "maybe"}),
        ("at most 10000", "note", "1", {"text": "x" * 10_001}),
        ("limited to", "note", "1", {"text": "x" * 2**18}),
        ("already undone", "undo", None, {"id": "none"}),
    ]:
        response = tab.post_edit(action, label, **fields)
        assert 400 <= response.status < 500 and message in response.text
    assert "not JSON" in client.send_request(f"{tab.path}/decisions", "POST", b"{").text
    assert not read_decisions(result_directory)


def test_corrupt_decisions_file_is_reported_and_not_overwritten(result_directory, client):
    tab = client.open_tab()
    (result_directory / "decisions.json").write_text('{"decisions": [')
    assert "decisions.json" in tab.post_edit("verdict", "1", status="accepted").text
    assert "decisions.json" in client.get_listing()["recordings"][0]["error"]
    assert (result_directory / "decisions.json").read_text() == '{"decisions": ['


@pytest.mark.parametrize("message", ["no such directory", "choose another with --port"])
def test_review_command_reports_startup_errors(message, output_directory, client):
    process = run_command(
        "review",
        output_directory / "absent" if "directory" in message else output_directory,
        "--port",
        client.port,
    )
    assert (process.returncode, process.stderr.count("\n"), message in process.stderr) == (
        1,
        1,
        True,
    )
