"""Runs a session for an event loop, on threads that block in its place."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

from delegate.device.client.cancellation import Cancellation
from delegate.device.client.failures import Deadline
from delegate.session.control import RunControl, missed_its_turn
from delegate.session.engine import Engine, Inputs, RunOutputs, UncommittedRun

_MOST_THREADS = 64
"""Twice the calls that a server works on at once. More runs wait for a thread."""


class AsyncRunner:
    """A run's state is committed in the caller's own task. So it changes just when the caller gets
    the result, and a cancellation cannot come between the two."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "delegate-run")
        self._turns: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    async def run(
        self, inputs: Inputs, signature: str | None, deadline: Deadline | None
    ) -> RunOutputs:
        if not self._engine.takes_turns:
            return (await self._attempt(inputs, signature, deadline)).result
        turn = await self._turn(deadline)
        try:
            while True:  # more than once only if another thread has run the session meanwhile
                run = await self._attempt(inputs, signature, deadline)
                if self._engine.commit(run):
                    return run.result
        finally:
            turn.release()

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _turn(self, deadline: Deadline | None) -> asyncio.Lock:
        """Runs get the state in the order of their calls, and wait for it without a thread."""
        for ended in [loop for loop in self._turns.copy() if loop.is_closed()]:
            self._turns.pop(ended, None)
        turn = self._turns.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        try:
            async with asyncio.timeout(deadline.left() if deadline else None):
                await turn.acquire()
        except TimeoutError:
            assert deadline
            raise missed_its_turn(deadline) from None
        return turn

    async def _attempt(
        self, inputs: Inputs, signature: str | None, deadline: Deadline | None
    ) -> UncommittedRun:
        cancellation = Cancellation()
        control = RunControl(deadline, cancellation)
        context = contextvars.copy_context()  # it has the caller's span
        try:
            running = self._threads.submit(
                context.run, self._engine.attempt, inputs, signature, control
            )
        except RuntimeError:
            self._engine.check_open()
            raise
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            cancellation.cancel()
            raise
