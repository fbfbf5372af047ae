"""What the scripts share. It needs only the standard library, on any system."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS, VENV = ROOT / "scripts", ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*command: object, **environment: str) -> None:
    """Run a command in the checkout, and end with its status if it fails."""
    if status := subprocess.call([*map(str, command)], cwd=ROOT, env={**os.environ, **environment}):
        sys.exit(status)


def set_up(purpose: str) -> None:
    """Make .venv and install what `train`, `test` or `docs` needs, unless that is done already."""
    constraints, requirements = SCRIPTS / "constraints.txt", SCRIPTS / f"requirements-{purpose}.txt"
    fingerprint = b"".join(
        map(Path.read_bytes, (ROOT / "pyproject.toml", constraints, requirements))
    )
    stamp = VENV / f"installed-{purpose}"
    if stamp.exists() and stamp.read_bytes() == fingerprint:
        return
    print("Installing into .venv; this happens once.", flush=True)
    if not any(PYTHON.parent.glob("pip*")):
        python = os.environ.get("PYTHON") or sys.executable
        if subprocess.call([python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]):
            print(
                "error: yolo9000 needs Python 3.11 or later. Name one in PYTHON.", file=sys.stderr
            )
            sys.exit(2)
        run(python, "-m", "venv", VENV)
    install = PYTHON, "-m", "pip", "install", "--quiet", "--constraint", constraints
    run(*install, "--requirement", requirements)
    if purpose == "test":  # an oracle; its torchvision would replace torch by a CUDA build
        run(*install, "--no-deps", "timm")
    stamp.write_bytes(fingerprint)


@contextmanager
def run_in_background(*command: object, **environment: str):
    """Run a command while the block runs, then print its output. Either can fail the script."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*map(str, command)],
            cwd=ROOT,
            env={**os.environ, **environment},
            stdout=log,
            stderr=log,
        )
        try:
            yield
        except KeyboardInterrupt:
            process.terminate()
            raise
        finally:
            process.wait()
            log.seek(0)
            sys.stdout.buffer.write(log.read())
            sys.stdout.flush()
    if process.returncode:
        sys.exit(process.returncode)


def run_in_parallel(*jobs: tuple[Sequence[object], dict[str, str]]) -> None:
    """Run (command, environment) pairs in order, one on each core. Any can fail the script."""

    def run_job(job: tuple[Sequence[object], dict[str, str]]) -> object:
        try:
            with run_in_background(*job[0], **job[1]):
                return 0
        except SystemExit as failure:
            return failure.code

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        statuses = list(pool.map(run_job, jobs))
    if status := next(filter(None, statuses), 0):
        sys.exit(status)
