"""Many clients on one server that suffers random faults and is killed now and then.

Usage: python -m benchmarks.soak [RUNS [CLIENTS]]

Every result is compared with LiteRT's. The exit status is 1 after a wrong result, a hang, growth in
memory, threads or descriptors, or anything left behind. It reads /proc, so it needs Linux.
"""

import faulthandler
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from delegate import Delegate, DeviceError, FallbackWarning, Session
from delegate.testing import ModelBuilder
from delegate.text import table
from tests.ops.cases.control import running_sum
from tests.support.litert import LiteRt

ROUNDS = 10
KILLED_IN = (1, 2)  # early rounds, so that the last server lives long enough to show a leak
RUNS_PER_SESSION = 250
TIMEOUT_SECONDS = 1
HANG_SECONDS = 120
MOST_GROWTH = {"MiB": 16, "threads": 16, "descriptors": 8}

FAULTS = [
    ("fail", "execute", 0.01, ""),
    ("fail", "execute", 0.01, 'code = "RESOURCE_EXHAUSTED_TRANSIENT"'),
    ("fail", "execute", 0.001, 'code = "DEAD_OBJECT"'),
    ("delay", "execute", 0.005, "seconds = 0.02"),
    ("hang", "execute", 0.0003, ""),
    ("drop", "execute", 0.001, ""),
    ("corrupt", "execute", 0.001, 'what = "shape"'),
    ("fail", "prepare", 0.02, ""),
    ("drop", "prepare", 0.01, ""),
    ("fail", "supported_operations", 0.02, 'code = "MISSED_DEADLINE_TRANSIENT"'),
    ("fail", "release", 0.05, ""),
]


def stateful_model(rng):
    """An int8 layer whose outputs add up in a variable, so one lost or repeated run shows."""
    builder = ModelBuilder()
    x = builder.input("x", [1, 64], "int8", scale=0.05)
    weights = builder.constant(rng.integers(-127, 128, (32, 64), np.int8), scale=0.01)
    y = builder.op("FULLY_CONNECTED", x, weights, None, scale=0.25)
    return builder.build(running_sum(builder, builder.op("DEQUANTIZE", y, dtype="float32"))[1])


class Server:
    def __init__(self, folder):
        self.address, self._faults = f"unix:{folder / 'socket'}", folder / "faults.toml"
        entries = [
            f'[[fault]]\nkind = "{kind}"\non = "{call}"\nprobability = {chance}\n{more}\n'
            for kind, call, chance, more in FAULTS
        ]
        self._faults.write_text("".join(["format_version = 1\n", *entries]))
        self.start()

    def start(self):
        flags = [f"--listen={self.address}", f"--faults={self._faults}", "--log-level=off"]
        command = [sys.executable, "-m", "accelerator_server", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.process.stdout as out:
            out.readline()

    def stop(self, signal_name="terminate"):
        getattr(self.process, signal_name)()
        self.process.wait()


class Client:
    """Every fourth raises, and then repeats the run as an application would."""

    def __init__(self, number, address):
        self._rng = np.random.default_rng(number)
        self._model = stateful_model(self._rng)
        on_error = "raise" if number % 4 == 3 else "fallback"
        self.npu = Delegate(address, on_error=on_error, execute_timeout=TIMEOUT_SECONDS)
        self.counts, self.slowest, self._session = Counter(), 0, None

    def work(self, runs):
        for _ in range(runs):
            if self.counts["runs"] % RUNS_PER_SESSION == 0:
                self.end_session()
                self._session = self._insist(Session, self._model, self.npu)
                self._oracle = LiteRt(self._model)
            inputs = {"x": self._rng.integers(-128, 128, (1, 64), np.int8)}
            start, events = time.monotonic(), len(self._session.fallbacks)
            (got,) = self._insist(self._session.run, inputs).values()
            self.slowest = max(self.slowest, time.monotonic() - start)
            (wanted,) = self._oracle.run(inputs)
            self.counts["runs"] += 1
            self.counts["wrong"] += not np.array_equal(got, wanted)
            self.counts["fell back"] += len(self._session.fallbacks) > events
            self.counts["planned on the CPU"] += not self._session.plan.partitions

    def end_session(self):
        if self._session:
            self._session.close()

    def _insist(self, call, *arguments):
        while True:
            try:
                return call(*arguments)
            except DeviceError:
                self.counts["raised"] += 1
                time.sleep(0.1)


def usage(pid):
    process = Path(f"/proc/{pid}")
    pages = int((process / "statm").read_text().split()[1])
    return {
        "MiB": round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20),
        "threads": len(list((process / "task").iterdir())),
        "descriptors": len(list((process / "fd").iterdir())),
    }


def leftovers(folder):
    children = [p.read_text().split() for p in Path("/proc/self/task").glob("*/children")]
    sockets = Path("/proc/net/unix").read_text().splitlines()
    return [
        *(f"process {pid}" for pids in children for pid in pids),
        *(f"thread {t.name}" for t in threading.enumerate() if t is not threading.main_thread()),
        *(f"socket {line.split()[-1]}" for line in sockets if str(folder) in line),
        *(f"file {path}" for path in folder.glob("socket*")),
    ]


def soak(server, clients, runs):
    """What each process uses after each round."""
    readings, rng = [], random.Random(0)
    with ThreadPoolExecutor(len(clients)) as pool:
        for number in range(ROUNDS):
            share = (runs * (number + 1)) // ROUNDS - (runs * number) // ROUNDS
            faulthandler.dump_traceback_later(HANG_SECONDS + share, exit=True)
            work = [pool.submit(client.work, share) for client in clients]
            if number in KILLED_IN:
                time.sleep(rng.uniform(0.1, 0.5))
                server.stop("kill")
                server.start()
            for future in work:
                future.result()
            readings.append({"clients": usage(os.getpid()), "server": usage(server.process.pid)})
    return readings


def main(runs=50_000, count=16):
    warnings.simplefilter("ignore", FallbackWarning)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as name, threadpool_limits(1):
        server = Server(Path(name))
        try:
            clients = [Client(number, server.address) for number in range(count)]
            readings = soak(server, clients, -(-runs // count))
            for client in clients:
                client.end_session()
                client.npu.close()
        finally:
            server.stop()
        time.sleep(1)  # threads end by themselves, just after their streams
        faults = [f"left behind: {thing}" for thing in leftovers(Path(name))]
    faulthandler.cancel_dump_traceback_later()
    counts = sum((client.counts for client in clients), Counter())
    rows = [("After round", *(str(n + 1) for n in range(ROUNDS)))]
    for side in ("clients", "server"):
        for what, most in MOST_GROWTH.items():
            series = [reading[side][what] for reading in readings]
            rows.append((f"{side}: {what}", *map(str, series)))
            if series[-1] - max(series[: ROUNDS // 2]) > most:
                faults.append(f"growth in {side}: {what}")
    faults += [f"{counts['wrong']} wrong results"] * bool(counts["wrong"])
    print(*table(rows), sep="\n")
    print(", ".join(f"{number:,} {what}" for what, number in counts.items()))
    slowest = max(client.slowest for client in clients)
    print(f"{time.monotonic() - start:.0f} s in all; the slowest run took {slowest:.1f} s")
    print(*faults or ["no wrong result, no growth, nothing left behind"], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
