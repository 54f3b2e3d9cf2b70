"""Servers and clients in processes of their own. Memory is read from /proc, so this needs Linux."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def child(module, *arguments):
    """A Python module with one BLAS thread, and pipes for lines of text."""
    with subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def server(profile="reference", *flags):
    """A server on loopback: its address and its process id."""
    with child("accelerator_server", f"--device={profile}", "--log-level=error", *flags) as process:
        yield process.stdout.readline().split()[-1], process.pid


def resident_mib(pid, peak=False):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[1]) / 1024
