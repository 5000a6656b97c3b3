"""Writing a run's files while its training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """A context that runs jobs in order in one thread, and `when_idle` after the last in line.

    After a failure it runs no more, so a file is never newer than one that should precede it.
    `check`, `wait` and the end of the context raise that failure.
    """

    def __init__(self, when_idle: Callable[[], None]) -> None:
        self.when_idle = when_idle
        self.pool = ThreadPoolExecutor(1, thread_name_prefix="kdet-writer")
        self.jobs: deque[Future[None]] = deque()
        self.submitted = 0
        self.failed = False

    def __enter__(self) -> "Background":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.pool.shutdown()
        if not error:
            self.wait()

    def submit(self, job: Callable[[], None]) -> Future[None]:
        self.submitted += 1
        self.jobs.append(self.pool.submit(self._run, job, self.submitted))
        return self.jobs[-1]

    def check(self) -> None:
        while self.jobs and self.jobs[0].done():
            self.jobs.popleft().result()

    def wait(self) -> None:
        while self.jobs:
            self.jobs.popleft().result()

    def _run(self, job: Callable[[], None], number: int) -> None:
        if self.failed:
            return
        try:
            job()
            if number == self.submitted:
                self.when_idle()
        except BaseException:
            self.failed = True
            raise
