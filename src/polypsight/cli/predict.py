"""Commands that run a model on recordings: `predict`, `demo` and `live`."""

import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polypsight.cli.options import (
    Crf,
    CrfForm,
    Device,
    Model,
    ModelByInput,
    OpenBrowser,
    Output,
    Port,
    Sensitivity,
    Threads,
    Tta,
    resolve_crf_option,
)
from polypsight.cli.progress import ConsoleProgress

if TYPE_CHECKING:
    from polypsight.pipeline.live import Live, LiveEvent
    from polypsight.pipeline.result_writer import Outcome

_EVENT_MESSAGES = {
    "signal_lost": "SIGNAL LOST: nothing is being analysed. Reconnecting.",
    "signal_frozen": "PICTURE FROZEN: the source keeps sending the same picture.",
    "signal_back": "The picture is back.",
    "procedure": "A new procedure has started.",
}


def run_predict(
    inputs: Annotated[list[str], typer.Argument(help="Images, videos, directories and streams.")],
    output_directory: Output,
    model: ModelByInput = None,
    masks: Annotated[bool, typer.Option("--masks", help="Write 0/255 PNG masks.")] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Write grey probability maps.")
    ] = False,
    overlay: Annotated[
        bool, typer.Option("--overlay", help="Write the images with outlines.")
    ] = False,
    whole_screen: Annotated[
        bool,
        typer.Option(
            "--whole-screen", help="Keep the side panel in overlays. It may name the patient."
        ),
    ] = False,
    sequence: Annotated[
        bool, typer.Option("--sequence", help="A directory's images are the frames of one video.")
    ] = False,
    no_temporal: Annotated[
        bool, typer.Option("--no-temporal", help="Treat every frame as a still.")
    ] = False,
    frame_rate: Annotated[
        float | None, typer.Option("--rate", help="A sequence's frames per second, if known.")
    ] = None,
    tta: Tta = None,
    crf: Crf = None,
    crf_form: CrfForm = None,
    sensitivity: Sensitivity = 0.5,
    threads: Threads = None,
    device: Device = "auto",
    ray_address: Annotated[
        str | None,
        typer.Option("--ray", help="Spread the inputs over the Ray cluster at this address."),
    ] = None,
) -> None:
    """Outline the polyps in images and videos. Run it again to resume."""
    from polypsight.core.execution import count_usable_cpus
    from polypsight.formats.inputs import Settings
    from polypsight.pipeline.detector import Detector

    threads, crf_option = threads or count_usable_cpus(), resolve_crf_option(crf, crf_form)
    detector = Detector(model, threads, sensitivity, tta=tta, crf=crf_option, device=device)
    settings = Settings(
        masks, probabilities, overlay, whole_screen, sequence, not no_temporal, frame_rate
    )
    outcomes = []
    try:
        with ConsoleProgress() as progress:
            for outcome in detector.outcomes(
                inputs, output_directory, settings, progress, ray_address
            ):
                with progress.pause_bar():
                    for message in outcome.problems:
                        progress.note(f"error: {message}")
                    if outcome.counts.frames:
                        print(_format_summary(outcome, detector.record.device), flush=True)
                outcomes.append(outcome)
    except KeyboardInterrupt:
        progress.note("Stopped. Run the same command again to resume.")
        raise typer.Exit(130) from None
    if len(outcomes) > 1:
        print(_format_completion_table(outcomes))
    if not all(outcome.is_complete for outcome in outcomes):
        raise typer.Exit(1)


def run_demo(
    recording: Annotated[
        Path | None, typer.Argument(help="Your recording.", show_default="a drawn clip")
    ] = None,
    output_directory: Output = Path("out"),
) -> None:
    """Outline the polyps in a recording or, given none, in a clip that polypsight draws."""
    if recording is None:
        from polypsight.media.synthetic import write_synthetic_clip

        recording = write_synthetic_clip(output_directory)
        print(f"No recording given, so using {recording}, which is drawn: it shows no real colon.")
    run_predict([str(recording)], output_directory, overlay=True)


def run_live(
    source: Annotated[
        str, typer.Argument(help="A device (0, /dev/video0), an rtsp:// address, or a video file.")
    ],
    output_directory: Output = Path("out"),
    model: Model = "fast",
    overlay: Annotated[bool, typer.Option("--overlay", help="Record overlay.mp4.")] = False,
    duration: Annotated[
        float | None, typer.Option("--seconds", min=0.1, help="Stop after this long.")
    ] = None,
    sensitivity: Sensitivity = 0.5,
    threads: Threads = None,
    device: Device = "auto",
    serve_page: Annotated[
        bool, typer.Option("--page", help="Serve a page with the video.")
    ] = False,
    port: Port = 0,
    open_browser: OpenBrowser = False,
) -> None:
    """Follow polyps in live video. Alerts are printed as JSON lines."""
    from polypsight.core.execution import count_usable_cpus
    from polypsight.formats.inputs import Settings
    from polypsight.pipeline.detector import Detector
    from polypsight.pipeline.live import Live

    # Reserve one core for the decoder.
    detector = Detector(
        model, threads or max(1, count_usable_cpus() - 1), sensitivity, device=device
    )
    session = Live(
        detector, source, output_directory, Settings(overlay=overlay), on_event=_print_event
    )
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: session.stop())
    threading.Thread(target=_read_key_commands, args=(session,), daemon=True).start()
    _print_status("Type n and Enter for a new procedure; q and Enter, or Ctrl-C, to stop.")
    with ExitStack() as stack:
        if serve_page or port or open_browser:
            from polypsight.review.server import serve_live

            url = stack.enter_context(serve_live(session, port))
            _print_status(f"Watch at {url}")
            if open_browser:
                typer.launch(url)
        outcome = session.run(duration)
    _print_status(_format_summary(outcome, detector.record.device))
    median, p95 = session.delay(0.5), session.delay(0.95)
    _print_status(f"Frame in to result out: median {median} ms, 95% within {p95} ms")
    if not outcome.is_complete:
        sys.exit(f"error: {outcome.problems[0]}")


def _print_event(event: LiveEvent) -> None:
    print(event.as_json(), flush=True)
    if event.event in _EVENT_MESSAGES:
        _print_status(_EVENT_MESSAGES[event.event])


def _print_status(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _read_key_commands(session: Live) -> None:
    actions = {b"n": session.new_procedure, b"q": session.stop}
    with suppress(OSError):
        # Not `sys.stdin`, whose lock a blocked thread would hold at interpreter exit.
        while data := os.read(0, 256):
            for command in data.lower().split():
                actions.get(command, lambda: None)()


def _format_summary(outcome: Outcome, device: str) -> str:
    """Format one line with the counts and speed of `outcome`, and its `device`."""
    counts = outcome.counts
    parts = [
        f"{counts.frames} frame{'s' * (counts.frames != 1)}",
        f"{counts.with_polyps} with polyps",
    ]
    parts += [
        f"{count} {status.replace('_', ' ')}"
        for status, count in counts.by_status.items()
        if status != "ok"
    ]
    if counts.findings is not None:
        parts.append(f"{counts.findings} finding{'s' * (counts.findings != 1)}")
    if counts.frames > 1:
        parts.append(f"{counts.usable / counts.frames:.0%} usable")
    if outcome.kept:
        parts.append("done earlier" if not outcome.seconds else f"resumed at frame {outcome.kept}")
    elif counts.frames > 1:
        parts.append(f"{counts.frames / outcome.seconds:.0f} frames a second")
    parts.append("on the GPU" if device == "cuda" else "on the CPU")
    suffix = "" if outcome.is_complete else " (partial)"
    return f"{outcome.path}: {', '.join(parts)} -> {outcome.folder}{suffix}"


def _format_completion_table(outcomes: list[Outcome]) -> str:
    """Format the number of complete `outcomes`, and one line for each incomplete one."""
    incomplete = [outcome for outcome in outcomes if not outcome.is_complete]
    lines = [f"{len(outcomes) - len(incomplete)} of {len(outcomes)} inputs done in full."]
    for outcome in incomplete:
        status = "partial" if outcome.counts.frames else "failed"
        lines.append(f"{status:<8}{outcome.counts.frames:>8} frames  {outcome.problems[0]}")
    return "\n".join(lines)
