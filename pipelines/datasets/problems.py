"""What reading a dataset changed, assumed or could not accept, so that none of it is silent."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kdet.storage.reading import FileError, StrPath, place

log = logging.getLogger(__name__)

REFUSED = "Mistakes that stop training"
ASSUMED = "Readings that the files leave open"
LEFT_OUT = "Images left out"
LOOK_ALIKE = "Classes whose names differ only in case or spacing"
NO_TEST = "Test splits passed over for having no annotations"
NOT_USED = "Labels not used"
ONLY_IN_VAL = "Classes that are only in val, so training cannot learn them"
UNLABELLED = "Images with no label file, taken as background"

MAX_NAMED = 20  # images that a warning names


class Problem(NamedTuple):
    kind: str  # the heading that it is counted under
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{place(self.file, self.line)}: {self.message}"


class Problems(list[Problem]):
    def add(self, kind: str, file: StrPath, message: str, line: int | None = None) -> None:
        self.append(Problem(kind, str(file), line or None, message))

    def refuse(self, file: StrPath, message: str, line: int | None = None) -> None:
        self.add(REFUSED, file, message, line)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note a `FileError` and go on, so that one pass finds every mistake."""
        try:
            yield
        except FileError as error:
            self.refuse(error.path, error.cause, error.line)

    def by_kind(self) -> dict[str, list[Problem]]:
        kinds = defaultdict(list)
        for problem in self:
            kinds[problem.kind].append(problem)
        return dict(kinds)

    def report(self) -> None:
        """Raise the first mistake, or else log a count of each kind."""
        kinds = self.by_kind()
        if REFUSED in kinds:
            first, *others = kinds[REFUSED]
            more = f" (and {len(others)} more; `kdet check` lists them)" if others else ""
            raise FileError(first.file, first.message + more, first.line)
        for kind, problems in kinds.items():
            if kind in (ASSUMED, LEFT_OUT, LOOK_ALIKE, NOT_USED, ONLY_IN_VAL):
                lines = [f"{kind}: {len(problems)}", *map(str, problems[:MAX_NAMED])]
                if len(problems) > MAX_NAMED:
                    lines.append("...; `kdet check` lists them all")
                log.warning("%s", "\n  ".join(lines))
            else:
                places = list(dict.fromkeys(place(p.file, p.line) for p in problems))
                if len(places) > 2:
                    places = [*places[:2], "..."]
                log.warning("%s: %d (%s)", kind, len(problems), "; ".join(places))
