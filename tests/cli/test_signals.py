"""A program that is stopped prints no traceback, and leaves no process or draft."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from tests.planner.devices import chain

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def model(tmp_path):
    (tmp_path / "m.tflite").write_bytes(chain("RELU"))


@contextmanager
def program(folder, code, *arguments):
    """Its children share its pipes, so `communicate` returns only once they have all ended."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    with subprocess.Popen(
        [sys.executable, script, *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("package", "module"),
    [("delegate", "subprocess"), ("delegate", "numpy"), ("accelerator_server", "numpy")],
)
def test_ctrl_c_during_the_imports(tmp_path, package, module):
    code = f"""
        import signal, sys

        def interrupt(event, arguments):
            if event == "import" and arguments[0] == {module!r}:
                signal.raise_signal(signal.SIGINT)

        sys.addaudithook(interrupt)
        from {package}.cli import main
        main()
    """
    with program(tmp_path, code, "--version") as process:
        assert process.communicate(timeout=30) == ("", "")
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_no_draft(tmp_path, name):
    code = f"""
        import signal
        from delegate.cli import main
        from delegate.planner.writing.conversion import ModelConversion

        signal.signal(signal.{name}, signal.SIG_DFL)
        ModelConversion.attach = lambda *_: signal.raise_signal(signal.{name})
        main()
    """
    with program(tmp_path, code, "export", "m.tflite", "-o", "out.tflite") as process:
        assert process.communicate(timeout=30) == ("", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.tflite", "script.py"]
    assert process.returncode == 128 + signal.Signals[name]


BUSY_WORKERS = """
    import time
    from delegate.cli import main
    from delegate.session.engine import Engine

    def hang(*_):
        print("busy", flush=True)
        time.sleep(100)

    if __name__ == "__main__":
        main()
    else:
        Engine._run_batch = Engine.run_many = hang
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)],
)
def test_busy_workers_end_with_the_command(tmp_path, send, number):
    np.save(tmp_path / "data.npy", np.random.default_rng(0).random((300, 4), np.float32))
    line = "evaluate m.tflite --data data.npy --jobs 2"
    with program(tmp_path, BUSY_WORKERS, *line.split()) as process:
        assert process.stdout.readline() == "busy\n"
        send(process.pid, number)
        _, err = process.communicate(timeout=20)
    assert "Traceback" not in err


@pytest.mark.slow
def test_a_busy_worker_ends_with_a_server_that_is_killed(tmp_path):
    code = """
        import time
        from accelerator_server.backends.worker_process import WorkerProcess

        class Hanging:
            def __init__(self, abandoned):
                print("busy", flush=True)
                time.sleep(100)

        if __name__ == "__main__":
            WorkerProcess("a worker", Hanging).call("run")
    """
    with program(tmp_path, code) as process:
        assert process.stdout.readline() == "busy\n"
        process.kill()
        assert process.communicate(timeout=20)[0] == ""


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1:port",
        "tcp://127.0.0.1",
        "tcp://[::1",
        "tls://127.0.0.1:{port}",
        "nonesuch://127.0.0.1:{port}",
        "tcp://tcp://127.0.0.1:{port}",
        "tcp://127.0.0.1:{wrapped}",
    ],
)
def test_a_malformed_scheduler_is_named(cli, tmp_path, address):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        port = ours.getsockname()[1]
        scheduler = address.format(port=port, wrapped=port + 2**16)
        status, _, err = cli("evaluate --data x.npy --scheduler", scheduler, tmp_path / "m.tflite")
    assert (status, err.startswith("error: --scheduler"), err.count("\n")) == (2, True, 1)
