"""Cameras and network streams, through OpenCV. A slow reader gets the latest frame."""

import logging
import os
import re
import time
from collections.abc import Iterator
from threading import Condition, Event, Thread
from typing import Any

from kdet.errors import InputError
from kdet.pipelines.images.video import Frame, time_of_frame

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10  # for a stream to open, and for each frame

_URL = re.compile(r"(rtsps?|rtmps?|https?|rtp|srt|tcp|udp)://", re.IGNORECASE)
_CAMERA = re.compile(r"(?:/dev/video)?([0-9]{1,4})")


class LiveSource:
    """A camera by its number, or a stream by its URL. As text, it hides any password."""

    def __init__(self, address: int | str) -> None:
        self._address = address
        self._is_stopped = Event()
        self.rate = 0.0  # the frames in a second that it states, once it is open

    @classmethod
    def named_by(cls, given: object) -> "LiveSource | None":
        """A file or folder whose name is a number wins over that camera."""
        if isinstance(given, int):
            return cls(given)
        if not isinstance(given, str):
            return None
        if (camera := _CAMERA.fullmatch(given)) and not (given.isdigit() and os.path.exists(given)):
            return cls(int(camera[1]))
        return cls(given) if _URL.match(given) else None

    @property
    def stem(self) -> str:
        return f"camera{self._address}" if isinstance(self._address, int) else "stream"

    def __str__(self) -> str:
        if isinstance(self._address, int):
            return f"camera {self._address}"
        # A password may hold a "?", and a query an "@", so both are looked for in the whole.
        scheme, _, rest = self._address.partition("://")
        after_password = rest.rfind("@") + 1
        return f"{scheme}://{rest.partition('?')[0][after_password:]}"

    def stop(self) -> None:
        """End `frames` as if the source had ended. Any thread, or a signal's handler, may call."""
        self._is_stopped.set()

    def frames(self) -> Iterator[Frame]:
        """Frame 0, and then the latest whenever one is asked for.

        A frame's time is when it arrived after frame 0, or for a recording its place in that.
        """
        import cv2  # slow to import

        capture = self._opened()
        if (first := capture.read()[1]) is None:
            capture.release()
            raise InputError(f"{self}: cannot be opened, or gives no video")
        self.rate = capture.get(cv2.CAP_PROP_FPS)
        # A recording at a URL arrives as fast as it is read, so nothing need be dropped.
        is_recording = capture.get(cv2.CAP_PROP_FRAME_COUNT) > 1
        reader = _Reader(capture, self._is_stopped, drops=not is_recording)
        latest: Frame | None = Frame(first, 0, 0.0)
        taken = 0
        try:
            while latest is not None:
                yield latest._replace(pixels=cv2.cvtColor(latest.pixels, cv2.COLOR_BGR2RGB))
                taken, latest = taken + 1, reader.take()
        finally:
            self.stop()
            reader.finish()
        log.info("%s: ran on %d of %d frames", self, taken, reader.count)

    def _opened(self) -> Any:
        import cv2

        if isinstance(self._address, int):
            return cv2.VideoCapture(self._address)
        limit = 1000 * TIMEOUT_SECONDS
        limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, limit, cv2.CAP_PROP_READ_TIMEOUT_MSEC, limit]
        return cv2.VideoCapture(self._address, cv2.CAP_FFMPEG, limits)


class _Reader:
    """Reads in a thread, so that frames never queue up in the driver or the socket."""

    def __init__(self, capture: Any, is_stopped: Event, drops: bool) -> None:
        self.count = 1  # with frame 0
        self._capture, self._is_stopped, self._drops = capture, is_stopped, drops
        self._latest: Frame | None = None
        self._has_ended, self._changed = False, Condition()
        self._thread = Thread(target=self._read, daemon=True)
        self._thread.start()

    def take(self) -> Frame | None:
        """The latest frame that has not been taken, or None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._latest or self._has_ended)
            latest, self._latest = self._latest, None
            self._changed.notify_all()
        return latest

    def finish(self) -> None:
        """Once stopped, wait for the thread. Python would crash if it exited inside OpenCV."""
        with self._changed:
            self._changed.notify_all()
        self._thread.join(TIMEOUT_SECONDS)

    def _read(self) -> None:
        def has_room() -> bool:
            return self._drops or self._latest is None or self._is_stopped.is_set()

        start, seconds = time.monotonic(), 0.0
        try:
            while not self._is_stopped.is_set() and (frame := self._capture.read()[1]) is not None:
                if self._drops:
                    seconds = time.monotonic() - start
                else:
                    seconds = time_of_frame(self._capture, seconds)
                with self._changed:
                    self._changed.wait_for(has_room)
                    self._latest, self.count = Frame(frame, self.count, seconds), self.count + 1
                    self._changed.notify_all()
        finally:
            self._capture.release()
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()
