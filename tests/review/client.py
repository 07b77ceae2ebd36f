"""An HTTP client that sends the review page's requests without a browser."""

import http.client
import json
import struct
import time
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import cv2
import numpy as np


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.body)

    def decode_image(self):
        return decode_jpeg(self.body)

    def decode_packets(self):
        """Return each packet's header, with its image under `picture` as RGB or None."""
        assert self.status == 200, self.text
        packets, data = [], self.body
        while data:
            json_size, jpeg_size = struct.unpack(">II", data[:8])
            jpeg_start = 8 + json_size
            image = decode_jpeg(data[jpeg_start : jpeg_start + jpeg_size])
            packets.append(json.loads(data[8:jpeg_start]) | {"picture": image})
            data = data[jpeg_start + jpeg_size :]
        return packets


class Client:
    def __init__(self, address):
        self.address, self.port = address, urlsplit(address).port

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send_request(self, path, method="GET", body=None, headers=None, **query):
        connection = self.connect()
        try:
            connection.request(method, f"{path}?{urlencode(query)}", body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get_listing(self):
        """Return the listing, after every row is counted and every job has finished."""

        def poll_listing():
            listing = self.send_request("/api/recordings").json()
            is_busy = any(job["state"] in ("waiting", "running") for job in listing["jobs"])
            is_busy |= any("counting" in row for row in listing["recordings"])
            return None if is_busy else listing

        return wait_until(poll_listing)

    def open_tab(self, directory_name="clip"):
        (row,) = (
            row for row in self.get_listing()["recordings"] if row["folder"] == directory_name
        )
        return Tab(self, row["id"])


class Tab:
    """One browser tab. Like the page, it builds edits from the last state that it fetched."""

    def __init__(self, client, recording_id):
        self.client, self.id, self.path = client, recording_id, f"/api/recordings/{recording_id}"
        self.refresh_state()

    def refresh_state(self):
        self.state = self.client.send_request(self.path).json()
        return self.state

    def get_key(self, label):
        return next(
            finding["key"] for finding in self.state["findings"] if finding["label"] == label
        )

    def get_statuses(self):
        return {finding["label"]: finding["status"] for finding in self.state["findings"]}

    def post_edit(self, action, label=None, headers=None, **fields):
        edit = {"results": self.state["results"], "action": action} | fields
        edit |= {"finding": self.get_key(label)} if label else {}
        return self.client.send_request(f"{self.path}/decisions", "POST", json.dumps(edit), headers)

    def apply_edit(self, action, label=None, **fields):
        self.state = self.post_edit(action, label, **fields).json()

    def get_frame(self, index):
        def poll_frame():
            (packet,) = self.client.send_request(
                f"{self.path}/frames", start=index
            ).decode_packets()
            is_pending = "reading" in packet or packet.get("problem", "").startswith("Checking")
            return None if is_pending else packet

        return wait_until(poll_frame)


def decode_jpeg(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB) if jpeg else None


def wait_until(poll, timeout=120):
    """Call `poll` until it returns a truthy value, and return that. `timeout` is in seconds."""
    deadline = time.monotonic() + timeout
    while not (value := poll()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.05)
    return value
