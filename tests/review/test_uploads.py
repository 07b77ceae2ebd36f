"""Tests of file uploads and their analysis jobs."""

import threading

import pytest
from review.client import Client, wait_until
from review.scenes import WhitePixelModel, create_white_pixel_detector, get_jumping_box, write_scene
from support import read_json

from polypsight.core.limits import MAX_UPLOAD_BYTES
from polypsight.review.server import serve_review


def upload_file(client, name, content):
    assert client.send_request("/api/jobs", "POST", content, name=name).status == 204


def start_upload(client, size):
    connection = client.connect()
    connection.request("POST", "/api/jobs?name=clip.mp4", b"start", {"Content-Length": size})
    return connection


def test_uploaded_file_is_analysed_and_playable(clip, client):
    upload_file(client, "clip.mp4", clip.read_bytes())
    (job,) = client.get_listing()["jobs"]
    assert (job["state"], job["done"], job["total"]) == ("done", 60, 60)
    tab = client.open_tab()
    assert tab.id == job["recording"] and tab.state["findings"]
    assert tab.get_frame(30)["picture"] is not None
    client.send_request(f"/api/jobs/{job['id']}", "DELETE")
    assert client.get_listing()["jobs"] == []


def test_repeated_upload_preserves_files_and_decisions(clip, output_directory, client):
    upload_file(client, "clip.mp4", clip.read_bytes())
    tab = client.open_tab()
    tab.apply_edit("missed", frame=0, box=[150, 50, 20, 20])
    upload_file(client, "clip.mp4", clip.read_bytes())
    other_content = write_scene(clip.with_name("other.mp4"), get_jumping_box, 5).read_bytes()
    upload_file(client, "clip.mp4", other_content)
    assert sorted(row["frames"] for row in client.get_listing()["recordings"]) == [5, 60]
    assert len(tab.refresh_state()["marks"]) == 1
    copies = [path.read_bytes() for path in (output_directory / "dropped").rglob("*.mp4")]
    assert sorted(copies) == sorted([clip.read_bytes(), other_content])


@pytest.mark.parametrize("name", ["../../up.mp4", "..\\up.mp4", "..", "a\0b", "é" * 300, "NUL.mp4"])
def test_unsafe_name_stays_in_upload_directory_and_error_is_reported(
    name, output_directory, tmp_path, client
):
    upload_file(client, name, b"not a video")
    (job,) = client.get_listing()["jobs"]
    assert (job["state"], job["recording"]) == ("failed", None) and "not a video" in job["problem"]
    assert list(tmp_path.iterdir()) == [output_directory]
    assert [path.read_bytes() for path in (output_directory / "dropped").iterdir()] == [
        b"not a video"
    ]


def test_oversized_upload_is_rejected_before_body_is_sent(output_directory, client):
    connection = start_upload(client, MAX_UPLOAD_BYTES + 1)
    assert connection.getresponse().status == 413
    connection.close()
    assert not list(output_directory.iterdir())


def test_interrupted_upload_is_deleted_and_not_analysed(output_directory, client):
    connection, upload_path = start_upload(client, 1000), output_directory / "dropped" / "clip.mp4"
    wait_until(upload_path.exists)
    connection.close()
    wait_until(lambda: not upload_path.exists())
    assert client.get_listing()["jobs"] == []


def test_job_reports_progress_and_cancellation_leaves_partial_results(clip, output_directory):
    resume_event = threading.Event()

    class BlockingModel(WhitePixelModel):
        def predict(self, frame, state=None):
            assert frame.index < 10 or resume_event.wait(120)
            return super().predict(frame, state)

    detector = create_white_pixel_detector()
    detector._batch_model = BlockingModel()
    with serve_review(output_directory, lambda: detector) as url:
        client = Client(url)
        for name in ("clip.mp4", "waiting.mp4"):
            upload_file(client, name, clip.read_bytes())
        wait_until(lambda: client.send_request("/api/recordings").json()["jobs"][0]["done"] == 10)
        jobs = client.send_request("/api/recordings").json()["jobs"]
        for job in jobs:
            client.send_request(f"/api/jobs/{job['id']}", "DELETE")
        resume_event.set()
        assert [job["state"] for job in jobs] == ["running", "waiting"]
        errors = [job["problem"] for job in client.get_listing()["jobs"]]
        assert errors == ["stopped before the end"] * 2
    assert read_json(output_directory / "clip" / "run.json")["status"] == "partial"
    assert not (output_directory / "dropped" / "waiting.mp4").exists()
