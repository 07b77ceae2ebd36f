"""The server accepts only same-origin requests, and serves only files in the results."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from review.scenes import VIEW, write_results

from polypsight.formats.decisions import read_decisions

READ_AND_WRITE_SCRIPT = """async ([address, edit]) => {
  const options = { method: "POST", mode: "no-cors", body: JSON.stringify(edit) };
  await fetch(`${address}/decisions`, options).catch(() => {});
  const image = Object.assign(new Image(), { src: `${address}/picture?frame=5` });
  const attempts = await Promise.allSettled([fetch(address), image.decode()]);
  return attempts.map(({ status }) => status === "fulfilled");
}"""


@pytest.fixture
def other_origin(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "127.0.0.1.other.example"},
        {"Host": "localhost@other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_origin_reads_and_writes_return_403(
    headers, result_directory, output_directory, client
):
    tab = client.open_tab()
    responses = [
        client.send_request("/api/recordings", headers=headers),
        client.send_request(f"{tab.path}/picture", headers=headers, frame=0),
        client.send_request(f"/report/{tab.id}", headers=headers),
        client.send_request("/api/jobs", "POST", b"x", headers, name="a.mp4"),
        tab.post_edit("verdict", "1", headers, status="rejected"),
    ]
    assert [response.status for response in responses] == [403] * 5
    assert not read_decisions(result_directory) and list(output_directory.iterdir()) == [
        result_directory
    ]


def test_cross_origin_script_is_blocked_in_chromium(result_directory, client, other_origin, page):
    tab = client.open_tab()
    note = {
        "results": tab.state["results"],
        "action": "note",
        "finding": tab.get_key("1"),
        "text": "x",
    }
    page.goto(other_origin)
    assert page.evaluate(READ_AND_WRITE_SCRIPT, [client.address + tab.path[1:], note]) == [
        False,
        False,
    ]
    assert not read_decisions(result_directory)


def test_loopback_hosts_and_cross_site_navigation_are_allowed(client):
    for host in (f"localhost:{client.port}", "127.0.0.1:9000", "[::1]:9000"):
        headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
        assert client.send_request("/api/recordings", headers=headers).status == 200
    response = client.send_request(
        "/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    )
    assert response.status == 200 and response.headers["Cache-Control"] == "no-store"
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_file_paths_in_urls_return_404(result_directory, client):
    for path in [
        "/static/../server.py",
        "/static/..%2Fserver.py",
        "/static/..%5Cserver.py",
        "/clip/run.json",
        "/api/recordings/clip",
        "/api/recordings/%2E%2E",
        "/report/clip",
    ]:
        assert client.send_request(path).status == 404, path


def test_symlinked_result_directory_is_not_listed(clip, output_directory, tmp_path, client):
    (output_directory / "linked").symlink_to(write_results(clip, tmp_path / "private"))
    assert client.get_listing()["recordings"] == []


@pytest.mark.parametrize("name", ["run.json", "frames.jsonl", "findings", "findings/1.jpg"])
def test_symlink_out_of_result_directory_is_rejected(name, result_directory, tmp_path, client):
    (result_directory / name).symlink_to(shutil.move(result_directory / name, tmp_path / "private"))
    (row,) = client.get_listing()["recordings"]
    assert "leads out" in row["error"]
    for path in ("/api/recordings/{}", "/api/recordings/{}/picture", "/report/{}"):
        assert "leads out" in client.send_request(path.format(row["id"]), frame=5, slot=0).text


def test_served_images_exclude_the_side_panel(result_directory, client):
    tab = client.open_tab()
    tab.apply_edit("missed", frame=40, box=[100, 20, 30, 30])
    queries = {"frame": 5, "slot": 0}, {"frame": 8}, {"frame": 40, "mark": tab.state["last"]["id"]}
    images = [
        client.send_request(f"{tab.path}/picture", **query).decode_image() for query in queries
    ]
    for image in [*images, tab.get_frame(8)["picture"]]:
        assert image.shape[1::-1] == VIEW[2:]
        assert not ((image[..., 1] > 200) & (image[..., ::2].max(axis=2) < 80)).any()
