"""The review page's HTTP server: routes, same-origin checks, and a listener on loopback."""

import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import uvicorn
from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polypsight.core.errors import InputError, LimitError, PolypsightError, format_error
from polypsight.core.limits import MAX_EDIT_BYTES
from polypsight.formats.documents import validate_document
from polypsight.review.jobs import Job, JobQueue
from polypsight.review.library import Library, NotFoundError
from polypsight.review.live import LiveFeed
from polypsight.review.payloads import JsonObject
from polypsight.review.recording import ConflictError, Edit, OpenRecording, check_symlinks

if TYPE_CHECKING:
    from polypsight.pipeline.detector import Detector
    from polypsight.pipeline.live import Live

_LOOPBACK = "127.0.0.1"
# Any port is allowed, for tunnels. The host names are fixed, which prevents DNS rebinding.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_SHUTDOWN_DELAY = 0.3  # seconds for an open page to receive the end of a live session
_BASE_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_REPORT_POLICY = f"{_BASE_POLICY}; img-src data:; style-src 'unsafe-inline'"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        f"{_BASE_POLICY}; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'"
    ),
    "Cache-Control": "no-store",  # keeps patient images out of the browser's disk cache
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# Not from `mimetypes`, which on Windows reads the type of scripts from the registry.
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_BINARY_TYPE = "application/octet-stream"
_STATUS_CODES: dict[type, int] = {NotFoundError: 404, ConflictError: 409, LimitError: 413}


@contextmanager
def serve_review(
    root: Path, load_detector: Callable[[], Detector], port: int = 0, feed: LiveFeed | None = None
) -> Iterator[str]:
    """Serve the results under `root` from a thread, and yield the URL.

    `load_detector` returns the detector for uploads. A `port` of 0 selects any free port.
    """
    if not root.is_dir():
        raise InputError(f"{root}: {'not a' if root.exists() else 'no such'} directory")
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        reason = format_error(error).split(" (while")[0]
        raise PolypsightError(f"port {port}: {reason}; choose another with --port") from error
    # Accepted sockets inherit this. Without it, a short response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with (
        listener,
        closing(Library(root)) as library,
        closing(JobQueue(root, load_detector)) as jobs,
    ):
        config = uvicorn.Config(
            _Routes(library, jobs, feed).build_app(),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=3,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://{_LOOPBACK}:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_live(session: Live, port: int = 0) -> Iterator[str]:
    """As `serve_review`, with the frames of `session`, which the caller runs inside the block."""
    feed = LiveFeed(session)
    session.output.mkdir(parents=True, exist_ok=True)
    with serve_review(session.output, lambda: session.detector, port, feed) as url:
        try:
            yield f"{url}#live"
        finally:
            feed.set_signal("ended")
            time.sleep(_SHUTDOWN_DELAY)


class SameOriginMiddleware:
    """Rejects requests from other origins, and adds security headers to every response."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        app = self.app
        if scope["type"] == "http" and not _is_same_origin(scope):
            app = PlainTextResponse("polypsight accepts only same-origin, local requests.", 403)
        await app(scope, receive, send_with_headers)


def _is_same_origin(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    if not _LOOPBACK_HOST.fullmatch(host) or headers.get("origin") not in (None, f"http://{host}"):
        return False
    # Another site may link to the page itself, which holds no data.
    is_navigation = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
    return is_navigation or headers.get("sec-fetch-site", "none") in ("none", "same-origin")


class _FramesQuery(BaseModel):
    start: Annotated[int, Field(ge=0)]
    count: Annotated[int, Field(ge=1, le=32)] = 1
    step: Annotated[int, Field(ge=1, le=32)] = 1


class _ThumbnailQuery(BaseModel):
    frame: int
    slot: Annotated[int, Field(ge=0)] | None = None  # an index into the frame's polyps
    mark: str | None = None  # the id of a missed polyp


class _UploadQuery(BaseModel):
    name: str
    size: Annotated[int, Field(ge=0)]


class _Routes:
    """The request handlers. Synchronous ones run on Starlette's worker threads."""

    def __init__(self, library: Library, queue: JobQueue, feed: LiveFeed | None) -> None:
        self._library, self._queue, self._feed = library, queue, feed
        static = files("polypsight.review") / "static"
        self._static_files = {entry.name: entry for entry in static.iterdir() if entry.is_file()}

    def build_app(self) -> Starlette:
        prefix = "/api/recordings/{id}"
        routes = [
            Route("/", self.get_static_file),
            Route("/static/{name}", self.get_static_file),
            Route("/report/{id}", self.get_report),
            Route("/api/recordings", self.list_recordings),
            Route(prefix, self.get_state),
            Route(f"{prefix}/timeline", self.get_timeline),
            Route(f"{prefix}/frames", self.get_frames),
            Route(f"{prefix}/picture", self.get_thumbnail),
            Route(f"{prefix}/decisions", self.post_decision, methods=["POST"]),
            Route("/api/jobs", self.post_job, methods=["POST"]),
            Route("/api/jobs/{id}", self.delete_job, methods=["DELETE"]),
            Route("/api/live/after/{serial:int}", self.get_live_frame),
            Route("/api/live/picture/{track:int}", self.get_live_thumbnail),
            Route("/api/live/{command}", self.post_live_command, methods=["POST"]),
        ]
        return Starlette(
            routes=routes,
            middleware=[Middleware(SameOriginMiddleware)],
            exception_handlers={PolypsightError: _handle_error, ClientDisconnect: _handle_error},
        )

    def get_static_file(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in self._static_files:
            raise HTTPException(404)
        media_type = _MEDIA_TYPES.get(name.split(".")[-1])
        return Response(self._static_files[name].read_bytes(), media_type=media_type)

    def get_report(self, request: Request) -> Response:
        from polypsight.reports.procedure import render_report

        directory = self._library.get_directory(request.path_params["id"])
        check_symlinks(directory)
        headers = {"Content-Security-Policy": _REPORT_POLICY}
        return Response(render_report(directory), 200, headers, _MEDIA_TYPES["html"])

    def list_recordings(self, request: Request) -> Response:
        jobs = [self._serialise_job(job) for job in list(self._queue.jobs.values())]
        rows = self._library.list_rows()
        return _to_json_response({"recordings": rows, "jobs": jobs, "live": bool(self._feed)})

    def get_state(self, request: Request) -> Response:
        recording = self._open_recording(request)
        if request.query_params.get("known") == recording.compute_state_version():
            return Response(status_code=204)
        return _to_json_response(recording.serialise_state())

    def get_timeline(self, request: Request) -> Response:
        return _to_json_response(self._open_recording(request).serialise_timeline())

    def get_frames(self, request: Request) -> Response:
        recording = self._open_recording(request)
        query = _parse_query(_FramesQuery, request.query_params)
        stop = max(query.start + 1, len(recording.index))
        frames = range(query.start, stop, query.step)[: query.count]
        return Response(recording.encode_frames(frames), media_type=_BINARY_TYPE)

    def get_thumbnail(self, request: Request) -> Response:
        query = _parse_query(_ThumbnailQuery, request.query_params)
        recording = self._open_recording(request)
        return _to_jpeg_response(recording.render_thumbnail(query.frame, query.slot, query.mark))

    async def post_decision(self, request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_EDIT_BYTES:
                raise LimitError(f"a decision is limited to {MAX_EDIT_BYTES // 2**10} kB")
        try:
            edit = validate_document(Edit, json.loads(body), "the decision", InputError)
        except (ValueError, RecursionError) as error:
            raise InputError("the decision is not JSON") from error

        def save_edit() -> Response:
            recording = self._open_recording(request)
            recording.save_edit(edit)
            return _to_json_response(recording.serialise_state())

        return await run_in_threadpool(save_edit)

    async def post_job(self, request: Request) -> Response:
        name, size = request.query_params.get("name"), request.headers.get("content-length")
        upload = _parse_query(_UploadQuery, {"name": name, "size": size})
        with self._queue.receive_upload(upload.name, upload.size) as file:
            async for chunk in request.stream():
                await run_in_threadpool(file.write, chunk)
        return Response(status_code=204)

    def delete_job(self, request: Request) -> Response:
        self._queue.dismiss_job(request.path_params["id"])
        return Response(status_code=204)

    def get_live_frame(self, request: Request) -> Response:
        packet = self._get_feed().wait_for_packet(request.path_params["serial"])
        return Response(packet, media_type=_BINARY_TYPE)

    def get_live_thumbnail(self, request: Request) -> Response:
        return _to_jpeg_response(self._get_feed().get_thumbnail(request.path_params["track"]))

    def post_live_command(self, request: Request) -> Response:
        session = self._get_feed().session
        commands = {"procedure": session.new_procedure, "stop": session.stop}
        if request.path_params["command"] not in commands:
            raise HTTPException(404)
        commands[request.path_params["command"]]()
        return Response(status_code=204)

    def _open_recording(self, request: Request) -> OpenRecording:
        return self._library.open_recording(request.path_params["id"])

    def _get_feed(self) -> LiveFeed:
        if self._feed is None:
            raise NotFoundError("There is no live session. Start polypsight live with --page.")
        return self._feed

    def _serialise_job(self, job: Job) -> JsonObject:
        fields = {name: getattr(job, name) for name in ("id", "state", "done", "total")}
        recording_id = job.result_directory and self._library.compute_id(job.result_directory)
        return fields | {"problem": job.error, "name": job.path.name, "recording": recording_id}


def _parse_query[Query: BaseModel](schema: type[Query], fields: Mapping[str, object]) -> Query:
    return validate_document(schema, dict(fields), "the request", InputError)


def _to_json_response(content: JsonObject) -> Response:
    # Escaped to ASCII, because a file name need not be valid Unicode.
    return Response(json.dumps(content, separators=(",", ":")), media_type="application/json")


def _to_jpeg_response(content: bytes) -> Response:
    return Response(content, media_type="image/jpeg") if content else Response(status_code=204)


def _handle_error(request: Request, error: Exception) -> Response:
    message = str(error).encode(errors="backslashreplace")
    return Response(message, _STATUS_CODES.get(type(error), 400), media_type="text/plain")
