"""`mapped` hands over what is done before it reads on."""

from concurrent.futures import Executor, Future
from contextlib import nullcontext
from functools import partial

from delegate.data.parallel import mapped


class Immediate(Executor):
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def test_a_finished_result_does_not_wait_for_more_input():
    results, owed = [], []

    def source():
        for number in range(20):
            owed.append(number - len(results))
            yield number

    negating = partial(nullcontext, partial(map, int.__neg__))
    results.extend(mapped(negating, source(), Immediate(), size=lambda _: 2**30))
    assert results == [-number for number in range(20)]
    assert owed[2:] == [0] * 18
