"""Reading a SavedModel's graph before TensorFlow loads it, since a graph is a program."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from kdet.errors import listed
from kdet.pipelines.inference.exports.operations import FOR_SESSIONS, HARMLESS
from kdet.storage.reading import MB, FileError, read_bytes

MAX_GRAPH_BYTES = 2048 * MB  # protobuf's own limit

_KINDS = ("bare_concrete_function", "captured_tensor", "constant", "function", "variable")
_CONTAINERS = (
    *("_generic_user_object", "signature_map"),
    *("trackable_dict_wrapper", "trackable_list_wrapper", "trackable_tuple_wrapper"),
)


def check_graph(folder: Path) -> None:
    """Refuse the SavedModel unless loading it and calling its functions can only compute."""
    saved = SavedModel.FromString(read_bytes(folder / "saved_model.pb", MAX_GRAPH_BYTES))
    # TensorFlow loads any other in its older way, which runs parts of the outer graph.
    if len(saved.meta_graphs) != 1 or not saved.meta_graphs[0].HasField("object_graph_def"):
        raise FileError(folder, "not a SavedModel that kdet exported")
    graph, objects = saved.meta_graphs[0].graph_def, saved.meta_graphs[0].object_graph_def
    functions = {function.signature.name: function for function in graph.library.function}
    if len(functions) < len(graph.library.function):
        raise FileError(folder, "two of the graph's functions have the same name")

    callable_ = _callable(objects, functions)
    refused = {node.op for node in graph.node} - HARMLESS - FOR_SESSIONS
    refused |= callable_ - functions.keys()  # the name of an operation, or another model's function
    for name, function in functions.items():
        used = {node.op for node in function.node_def} - HARMLESS
        refused |= used if name in callable_ else used - FOR_SESSIONS
    if refused:
        cause = f"the graph has operations that kdet does not run: {listed(sorted(refused))}"
        raise FileError(folder, cause)
    if strange := sorted(set(_strange_objects(objects))):
        raise FileError(folder, f"it has objects that kdet does not load: {listed(strange)}")


def _callable(objects: Any, functions: dict[str, Any]) -> set[str]:
    """The names of all that a loaded object or another function could call."""
    names = set(objects.concrete_functions)
    for node in objects.nodes:
        names.update(node.function.concrete_functions)
        if node.HasField("bare_concrete_function"):
            names.add(node.bare_concrete_function.concrete_function_name)
        if node.HasField("captured_tensor"):
            names.add(node.captured_tensor.concrete_function)
    for name, function in functions.items():
        if "api_implements" in function.attr:  # TensorFlow may swap it in for another function
            names.add(name)
        names.update(_named_functions(function.attr.values()))
        for node in function.node_def:
            names.update(_named_functions(node.attr.values()))
            if node.op in functions:
                names.add(node.op)
    return names


def _named_functions(attributes: Iterable[Any]) -> Iterator[str]:
    for value in attributes:
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield function.name
            # The loader does not tie such a name to this library, so it could mean any function.
            yield from (
                f"{name} as an argument" for name in _named_functions(function.attr.values())
            )


def _strange_objects(objects: Any) -> Iterator[str]:
    """Such as a resource, whose functions run as it is loaded, or an asset, which names a file."""
    for node in objects.nodes:
        if node.registered_name not in ("", "tf.TrackableConstant"):
            yield node.registered_name
        elif node.registered_saver or node.saveable_objects:
            yield "an object that restores itself"
        elif (kind := node.WhichOneof("kind")) == "user_object":
            if node.user_object.identifier not in _CONTAINERS:
                yield node.user_object.identifier
        elif kind not in _KINDS:
            yield str(kind)
