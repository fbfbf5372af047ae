"""Debian's libdarknet as an oracle. It exits on errors, so it runs in a process of its own."""

from pathlib import Path

import numpy as np

from support.common import run_python, skip_or_fail

LIBRARY = Path("/usr/lib/darknet/libdarknet.so")


def run_darknet(task, cfg, **arrays):
    """Run a task of libdarknet.py on a network's cfg text, in the working directory."""
    if not LIBRARY.exists():
        skip_or_fail("Debian's darknet package is not installed")
    Path("oracle.cfg").write_text(cfg)
    np.savez("oracle-input.npz", **arrays)
    run_python(Path(__file__).with_name("libdarknet.py"), LIBRARY, task)
    return np.load("oracle-output.npy")
