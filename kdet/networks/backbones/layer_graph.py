"""A functional model as a list of calls, which can be cut short and made again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import layers, tree

from kdet.ops.types import Tensor


class Call(NamedTuple):
    operation: Any  # a layer, or an operation such as the + between two tensors
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # by position and by name
    result: Any

    def inputs(self) -> list[Tensor]:
        return [x for x in tree.flatten(self.arguments) if isinstance(x, keras.KerasTensor)]


def layers_of(network: keras.Model) -> list[layers.Layer]:
    """Each layer once, with those of nested models in place of these."""
    found: list[layers.Layer] = []
    for layer in network.layers:
        found += layers_of(layer) if isinstance(layer, keras.Model) else [layer]
    return list(dict.fromkeys(found))


def calls_of(network: keras.Model) -> list[Call]:
    """In an order in which they can run. A `Sequential` gives the calls of its layers."""
    calls = []

    def noted(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, keras.Sequential):
            x = args[0]
            for layer in operation.layers:
                x = noted(layer, x)
            return x
        calls.append(Call(operation, (args, kwargs), operation(*args, **kwargs)))
        return calls[-1].result

    flat = keras.Model(network.inputs[0], network.outputs)
    keras.models.clone_model(flat, clone_function=lambda layer: layer, call_function=noted)
    return calls


def replay(calls: Sequence[Call], images: Tensor, apply: Callable[..., Any]) -> list[Any]:
    """The result of each call from other `images`, by `apply(place, *args, **kwargs)`."""
    twins = {id(calls[0].inputs()[0]): images}
    results = []
    for place, call in enumerate(calls):
        args, kwargs = tree.map_structure(lambda x: twins.get(id(x), x), call.arguments)
        results.append(apply(place, *args, **kwargs))
        twins.update(
            zip(map(id, tree.flatten(call.result)), tree.flatten(results[-1]), strict=True)
        )
    return results


def readers(calls: Sequence[Call]) -> list[list[int]]:
    """For each call, the places of those that read its result."""
    makers = {id(x): place for place, call in enumerate(calls) for x in tree.flatten(call.result)}
    found: list[list[int]] = [[] for _ in calls]
    for place, call in enumerate(calls):
        for x in call.inputs():
            if id(x) in makers:
                found[makers[id(x)]].append(place)
    return found


def bottlenecks(calls: Sequence[Call]) -> list[int]:
    """The places of the calls that no branch goes around."""
    places, furthest = [], 0
    for place, later in enumerate(readers(calls)):
        if furthest <= place:
            places.append(place)
        furthest = max([furthest, *later])
    return places


def without_top(calls: Sequence[Call]) -> list[Call]:
    """Up to the last map before a classifier pools or flattens it."""
    end = 0
    for place in bottlenecks(calls):
        operation, _, result = calls[place]
        is_pooled = isinstance(operation, layers.GlobalAveragePooling2D | layers.GlobalMaxPooling2D)
        if is_pooled or len(getattr(result, "shape", ())) != 4:
            break
        end = place + 1
    return list(calls[:end])
