"""The two loops of inference, and their forms for runtimes that take no loops in a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

Suppress = Callable[[Any, Any, Any, float, int], Any]  # as `kdet.ops.nms.suppress`

_runtime_nms: ContextVar[Suppress | None] = ContextVar("runtime_nms", default=None)


@contextmanager
def avoided(runtime_nms: Suppress) -> Iterator[None]:
    """What is traced within has no loops, and suppresses with a runtime's own operation."""
    token = _runtime_nms.set(runtime_nms)
    try:
        yield
    finally:
        _runtime_nms.reset(token)


def suppression(usual: Suppress) -> Suppress:
    return _runtime_nms.get() or usual


def mapped(function: Callable[[Any], Any], rows: Any) -> Any:
    """`keras.ops.map` over one tensor, whose number of rows is known."""
    if _runtime_nms.get() is None:
        return keras.ops.map(function, rows)
    results = map(function, keras.ops.unstack(rows))
    return keras.tree.map_structure(lambda *parts: keras.ops.stack(parts), *results)
