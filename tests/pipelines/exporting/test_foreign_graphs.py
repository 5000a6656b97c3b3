"""A SavedModel from someone else can only compute."""

import json
import shutil

import keras
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import kdet
from kdet.pipelines.inference.exports.graph_check import check_graph
from kdet.pipelines.inference.opening import open_model
from tests.helpers.commands import refusal

DESCRIPTION = {
    **{"format_version": 1, "name": "retinanet", "class_names": ["a"], "image_size": [64, 64]},
    **{"score_threshold": 0.05, "nms_threshold": 0.5, "max_detections": 100, "parents": []},
    **{"search_size": 0, "max_proposals": 0, "trained_on": "0123456789ab:42"},
}


def save(folder, also=lambda: None, **objects):
    """A SavedModel with kdet's description, whose signature calls `also`."""
    module = tf.Module()
    module.weight = tf.Variable(1.0)
    for name, value in objects.items():
        setattr(module, name, value)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False)
    def serve(image_bytes):
        also()
        return {"count": module.weight * 2}

    tf.saved_model.save(module, str(folder), signatures=serve)
    (folder / "assets.extra").mkdir()
    (folder / "assets.extra/kdet.json").write_text(json.dumps(DESCRIPTION))
    return folder


@pytest.fixture(scope="module")
def harmless(tmp_path_factory):
    return save(tmp_path_factory.mktemp("harmless"))


@pytest.fixture
def never_loads(monkeypatch):
    monkeypatch.setattr(tf.saved_model, "load", lambda folder: pytest.fail("it was loaded"))


def test_a_graph_that_only_computes_opens_with_the_first_format(harmless):
    served = open_model(harmless)
    assert (served.trained_on, served.report_threshold) == ("0123456789ab:42", None)


def test_predict_does_not_write_the_file_that_a_graph_asks_for(tmp_path):
    folder = save(tmp_path / "1", lambda: tf.io.write_file(str(tmp_path / "written"), "text"))
    (image := tmp_path / "a.png").write_bytes(
        tf.io.encode_png(tf.zeros((9, 9, 3), "uint8")).numpy()
    )
    assert refusal("predict", folder, image, "--json").endswith("kdet does not run: WriteFile")
    assert not (tmp_path / "written").exists()


def in_a_branch(path):
    return tf.cond(tf.random.uniform([]) < 2, lambda: tf.io.read_file(path), lambda: "")


def in_a_dataset(path):
    return tf.data.Dataset.from_tensors(path).map(tf.io.read_file).get_single_element()


@pytest.mark.parametrize(
    ("operation", "use"),
    [
        ("ReadFile", in_a_branch),
        ("ReadFile", in_a_dataset),
        ("PrintV2", lambda path: tf.print("text", output_stream=f"file://{path}")),
        ("EagerPyFunc", lambda path: tf.py_function(print, [], [])),
        ("SaveV2", lambda path: tf.raw_ops.SaveV2(**named(path), tensors=[1.0])),
        ("RestoreV2", lambda path: tf.raw_ops.RestoreV2(**named(path), dtypes=[tf.float32])),
    ],
)
def test_the_refusal_names_the_operation(operation, use, tmp_path, never_loads):
    with pytest.raises(kdet.InputError, match=f"kdet does not run: .*{operation}"):
        open_model(save(tmp_path / "1", lambda: use(str(tmp_path / "file"))))


def named(path):
    return {"prefix": path, "tensor_names": ["a"], "shape_and_slices": [""]}


def test_a_resource_is_refused_since_loading_would_run_its_functions(tmp_path, never_loads):
    class Resource(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.constant(0)

        def _initialize(self):
            return tf.constant(0)

    with pytest.raises(kdet.InputError, match="objects that kdet does not load"):
        open_model(save(tmp_path / "1", resource=Resource()))


ROUTES = ["call", "list", "argument", "operation", "stand-in", "object", "twin", "outside", "old"]


@pytest.mark.parametrize("route", ROUTES)
def test_the_saving_function_of_every_model_is_out_of_reach(route, harmless, tmp_path, never_loads):
    file = shutil.copytree(harmless, tmp_path / "1") / "saved_model.pb"
    (graph,) = (saved := SavedModel.FromString(file.read_bytes())).meta_graphs
    functions = graph.graph_def.library.function
    saver, serve = (next(f for f in functions if n in f.signature.name) for n in ("_save", "serve"))
    name, node, message = saver.signature.name, serve.node_def.add(op="Case"), "SaveV2"
    if route == "call":
        node.attr["f"].func.name = name
    elif route == "list":
        node.attr["branches"].list.func.add(name=name)
    elif route == "argument":
        node.attr["f"].func.name = serve.signature.name
        node.attr["f"].func.attr["g"].func.name, message = name, "as an argument"
    elif route == "operation":
        saver.signature.name = "Case"
    elif route == "stand-in":
        saver.attr["api_implements"].s = b"anything"
    elif route == "object":
        graph.object_graph_def.nodes.add().bare_concrete_function.concrete_function_name = name
    elif route == "twin":
        functions.add().signature.name, message = name, "the same name"
    elif route == "outside":
        node.attr["f"].func.name = message = "WriteFile"
    else:
        graph.ClearField("object_graph_def")
        message = "not a SavedModel that kdet exported"
    file.write_bytes(saved.SerializeToString())
    with pytest.raises(kdet.InputError, match=message):
        open_model(file.parent)


def test_absurd_sizes_in_the_description_are_refused(harmless, tmp_path, never_loads):
    file = shutil.copytree(harmless, tmp_path / "1") / "assets.extra/kdet.json"
    for key in ("search_size", "max_proposals", "max_detections"):
        file.write_text(json.dumps(DESCRIPTION | {key: 2 * 10**9}))
        with pytest.raises(kdet.InputError, match=f"{key} must be from"):
            open_model(tmp_path / "1")


def test_the_layers_of_an_ordinary_keras_backbone_are_accepted(tmp_path):
    x = images = keras.Input((None, None, 3))
    for layer in [
        layers.Normalization(mean=0.5, variance=2.0),
        layers.Resizing(16, 16, "bicubic"),
        layers.RandomFlip(),
        layers.SeparableConv2D(4, 3, padding="same", dilation_rate=2),
        layers.Conv2D(4, 3, padding="same", groups=2),
        layers.Conv2DTranspose(4, 2, 2),
        *(layers.BatchNormalization(), layers.GroupNormalization(2), layers.LayerNormalization()),
        *(layers.RMSNormalization(), layers.UnitNormalization(), layers.PReLU(shared_axes=(1, 2))),
        *map(layers.Activation, ("gelu", "silu", "mish", "hard_swish", "selu", "softmax", "celu")),
        *(layers.AveragePooling2D(4), layers.UpSampling2D(interpolation="bilinear")),
        *(layers.Cropping2D(4), layers.Dropout(0.1), layers.Permute((2, 1, 3)), layers.Dense(4)),
    ]:
        x = layer(x)
    x = keras.ops.roll(x * layers.GlobalAveragePooling2D(keepdims=True)(x), 1, axis=1)
    x = layers.Reshape((-1, 4))(keras.ops.image.extract_patches(x, 2))
    network = keras.Model(images, layers.MultiHeadAttention(2, 2)(x, x))
    weights = [variable.value for variable in network.variables]
    check_graph(save(tmp_path, lambda: network(tf.zeros((1, 8, 8, 3))), weights=weights))
