"""Set polypsight up in a virtual environment beside this file, and run it or its tests.

python tasks.py demo [RECORDING]    outline a recording, or a drawn clip, into ./out
python tasks.py test [PYTEST ARGS]  run the tests
python tasks.py lint                run ruff and mypy
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VERSION = (ROOT / ".python-version").read_text().strip()


def base_python() -> list[str]:
    """The Python that ONNX Runtime and Ray have builds for, whichever one runs this file."""
    if sys.version.startswith(f"{VERSION}."):
        return [sys.executable]
    for name, *flags in ([f"python{VERSION}"], ["py", f"-{VERSION}"]):
        if found := shutil.which(name):
            return [found, *flags]
    sys.exit(f"polypsight needs Python {VERSION}; install it, and run this again")


def environment(name: str, extras: str = "") -> Path:
    """The Python of an environment that is up to date with pyproject.toml."""
    folder = ROOT / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp, wanted = folder / "installed.toml", (ROOT / "pyproject.toml").read_bytes()
    wanted += VERSION.encode()
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Installing into {name}; this happens once.", flush=True)
        run(*base_python(), "-m", "venv", "--clear", folder, cwd=ROOT)
        run(python, "-m", "pip", "install", "--quiet", "--editable", f".{extras}", cwd=ROOT)
        stamp.write_bytes(wanted)
    return python


def run(*command: object, cwd: Path | None = None) -> None:
    if status := subprocess.run([str(part) for part in command], cwd=cwd).returncode:
        sys.exit(status)


def main(task: str = "", *arguments: str) -> None:
    if task == "demo":
        run(environment(".venv"), "-m", "polypsight", "demo", *arguments)
    elif task == "test":
        run(environment(".venv-test", "[test]"), "-m", "pytest", "-n", "2", *arguments, cwd=ROOT)
    elif task == "lint":
        for check in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
            run(environment(".venv-test", "[test]"), "-m", *check, cwd=ROOT)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
