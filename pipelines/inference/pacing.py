"""Reading ahead of the model, without holding back what a live source has given."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from queue import SimpleQueue
from threading import Thread

from kdet.errors import InputError
from kdet.pipelines.inference.sources import Picture

READERS = min(os.cpu_count() or 1, 8)
SLOW_SECONDS = 0.01  # an item that took longer to come was waited for, and so will the next be
PATIENCE_SECONDS = 0.05  # for the item after a quick one


def paced[T](items: Iterator[T]) -> Iterator[T | None]:
    """The items, with a None wherever the next one is not at hand.

    Only asking tells whether an iterator blocks, so a thread asks, for one item at a time.
    """
    requests: SimpleQueue[Future[tuple[T, float]] | None] = SimpleQueue()
    # An executor's thread would keep the program from ending while the iterator blocks.
    Thread(target=copy_context().run, args=(_answer, items, requests), daemon=True).start()
    try:
        is_paused = True
        while True:
            answer: Future[tuple[T, float]] = Future()
            requests.put(answer)
            if not is_paused and not wait([answer], PATIENCE_SECONDS).done:
                yield None
            if isinstance(error := answer.exception(), StopIteration):
                return
            if error is not None:
                yield None  # the earlier items still get their results
            item, seconds = answer.result()
            yield item
            if is_paused := seconds > SLOW_SECONDS:
                yield None
    finally:
        requests.put(None)


def one_by_one[T](items: Iterator[T]) -> Iterator[T | None]:
    """The items, with a None after each."""
    for item in items:
        yield item
        yield None


def read_ahead[T](
    read: Callable[[Picture], Iterable[T]], pictures: Iterable[Picture | None], ahead: int
) -> Iterator[T | None]:
    """What `read` gives for each picture, and the pauses. It does not read past a pause."""
    waiting: deque[tuple[Picture, Future[Iterable[T]]]] = deque()

    def all_but(count: int) -> Iterator[T]:
        while len(waiting) > count:
            picture, future = waiting.popleft()
            try:
                yield from future.result()
            except InputError as error:
                picture.fail(error)

    with ThreadPoolExecutor(READERS) as pool:
        for picture in pictures:
            if picture is None:
                yield from all_but(0)
                yield None
            else:
                waiting.append((picture, pool.submit(read, picture)))
                yield from all_but(ahead - 1)
        yield from all_but(0)


def _answer[T](items: Iterator[T], requests: SimpleQueue[Future[tuple[T, float]] | None]) -> None:
    while (answer := requests.get()) is not None:
        start = time.perf_counter()
        try:
            answer.set_result((next(items), time.perf_counter() - start))
        except BaseException as error:
            answer.set_exception(error)
