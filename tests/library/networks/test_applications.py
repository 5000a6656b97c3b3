"""`kdet.as_backbone`, against the networks and the `preprocess_input` of `keras.applications`."""

import keras
import numpy as np
import pytest
from keras import applications, layers
from numpy.testing import assert_allclose

import kdet
from kdet.networks.backbones.input_scaling import family_preprocess
from kdet.weights.scales import even_out_kernels
from tests.helpers.support import as_numpy, give_statistics, tiny_application, tiny_backbone

PIXELS = np.random.default_rng(0).uniform(0, 255, (1, 64, 96, 3)).astype("float32")
# A network's name, for each module. Those of the last four scale their input themselves.
NAMES = {
    "densenet": "densenet121",
    "inception_resnet_v2": "inception_resnet_v2",
    "inception_v3": "inception_v3",
    "mobilenet": "mobilenet_1.00_224",
    "mobilenet_v2": "mobilenetv2_1.00_224",
    "nasnet": "nasnet_mobile",
    "resnet": "resnet101",
    "resnet_v2": "resnet101v2",
    "vgg16": "vgg16",
    "vgg19": "vgg19",
    "xception": "xception",
    "convnext": "convnext_tiny",
    "efficientnet": "efficientnetb0",
    "efficientnet_v2": "efficientnetv2-b0",
    "mobilenet_v3": "MobileNetV3Small",
}


def assert_close(ours, theirs):
    theirs = as_numpy(theirs)
    assert np.std(theirs) > 0
    assert_allclose(as_numpy(ours), theirs, atol=1e-4 * np.abs(theirs).max())


def one_layer(name, *more):
    x = images = keras.Input((None, None, 3))
    for layer in (*more, layers.AveragePooling2D(2)):
        x = layer(x)
    return keras.Model(images, x, name=name)


def test_every_family_of_keras_is_known():
    modules = (getattr(applications, name) for name in dir(applications))
    found = {m.__name__.rpartition(".")[2] for m in modules if hasattr(m, "preprocess_input")}
    assert found - {"imagenet_utils", "resnet50"} == NAMES.keys()


@pytest.mark.parametrize(("module", "name"), NAMES.items())
def test_the_input_is_scaled_as_the_family_does(module, name):
    network = one_layer(name, layers.Rescaling(1.0))
    preprocess = getattr(applications, module).preprocess_input
    assert family_preprocess(network) is preprocess
    assert_close(kdet.as_backbone(network)(PIXELS)["C1"], network(preprocess(PIXELS.copy())))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "make", "maps"),
    [
        (
            "mobilenet",
            lambda: applications.MobileNet((32, 32, 3), 0.25, weights=None),
            {"C2": "conv_pw_3_relu", "C3": "conv_pw_5_relu", "C5": "conv_pw_13_relu"},
        ),
        (
            "efficientnet",
            lambda: applications.EfficientNetB0(False, None),
            {"C3": "block4a_expand_activation", "C5": "top_activation"},
        ),
    ],
)
def test_real_networks_give_their_own_maps(module, make, maps):
    give_statistics(network := make())
    ours = kdet.as_backbone(network)(PIXELS)
    outputs = {level: network.get_layer(name).output for level, name in maps.items()}
    trunk = keras.models.clone_model(
        keras.Model(network.inputs[0], outputs),
        keras.Input(PIXELS.shape[1:]),
        clone_function=lambda layer: layer,
    )
    theirs = trunk(getattr(applications, module).preprocess_input(PIXELS.copy()))
    for level in maps:
        assert_close(ours[level], theirs[level])
    assert [x.shape[1] for x in ours.values()] == [32, 16, 8, 4, 2]


def test_nested_grouped_and_normalizing_layers_are_carried_over():
    """As in ConvNeXt and EfficientNet."""
    images = keras.Input((64, 96, 3))
    x = layers.Normalization()(images)
    x = keras.Sequential([layers.Conv2D(4, 4, 4), layers.LayerNormalization()])(x)
    x = x + layers.Conv2D(4, 7, padding="same", groups=4)(x)
    give_statistics(network := keras.Model(images, x, name="convnext_tiny"))
    backbone = kdet.as_backbone(network)
    copy = keras.models.model_from_json(backbone.to_json())
    copy.set_weights(backbone.get_weights())
    assert_close(copy(PIXELS)["C2"], network(PIXELS))
    assert copy(PIXELS[:, :32])["C2"].shape == (1, 8, 24, 4)


def test_unpadded_layers_pad_and_a_branch_is_no_map():
    """As in Inception."""
    images = keras.Input((None, None, 3))
    x = layers.Conv2D(4, 3, 2)(images)
    branch = layers.Conv2D(2, 3, 2)(layers.Conv2D(7, 1)(x))
    x = layers.Concatenate()([branch, layers.MaxPooling2D(3, 2)(x)])
    network = keras.Model(images, x, name="inception_v3")
    maps = kdet.as_backbone(network)(PIXELS)
    assert [x.shape for x in maps.values()] == [(1, 32, 48, 4), (1, 16, 24, 6)]
    assert_close(maps["C2"][:, :-1, :-1], network(PIXELS / 127.5 - 1))


def test_freezing_and_scaling_kernels_survive_saving(tmp_path):
    backbone = kdet.as_backbone(tiny_application())
    before = as_numpy(backbone(PIXELS))
    model = kdet.build("retinanet", ["a"], "small", backbone, freeze=2)
    even_out_kernels(model.network, 0.5)
    model.save(tmp_path / "model.keras")
    loaded = kdet.load_model(tmp_path / "model.keras").get_backbone()
    trained = [weight.path.split("/")[-2:] for weight in loaded.trainable_weights]
    assert trained == [[f"conv{n}", part] for n in (3, 4, 5) for part in ("kernel", "bias")]
    assert np.sqrt(np.mean(loaded.get_layer("conv3").kernel.numpy() ** 2)) == pytest.approx(0.5)
    for level, x in loaded(PIXELS, training=True).items():
        assert_close(x, before[level])


def test_batch_norm_that_was_never_trained_stays_trainable():
    backbone = kdet.as_backbone(one_layer("vgg16", layers.BatchNormalization()))
    assert [weight.name for weight in backbone.trainable_weights] == ["gamma", "beta"]


@pytest.mark.parametrize("name", ["yolov3", "faster-rcnn-fpn", "ssd300"])
def test_other_families_take_it(name):
    backbone = kdet.as_backbone(tiny_application("vgg16"))
    model = kdet.build(name, ["a"], "small", backbone, image_size=64, freeze=1)
    copy = model.rebuilt()
    assert len(copy.trainable_weights) == len(model.trainable_weights)


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize("format", ["savedmodel", "litert", "onnx"])
def test_it_exports(format, tmp_path):
    backbone = kdet.as_backbone(tiny_application())
    model = kdet.build("retinanet", ["a"], "nano", backbone, image_size=64, score_threshold=0.0)
    kdet.export(model, tmp_path, format, score=0.0)
    picture = PIXELS[0, :, :64].astype("uint8")
    (ours,), (theirs,) = (kdet.predict(m, [picture], score=0.0) for m in (tmp_path, model))
    assert_allclose(ours.scores[:5], theirs.scores[:5], rtol=1e-3)
    assert len(ours.scores) >= 5


def test_a_map_may_be_named_but_must_have_its_stride():
    network = tiny_application()
    assert as_numpy(kdet.as_backbone(network, maps={"C3": "conv3"})(PIXELS))["C3"].min() < 0
    with pytest.raises(kdet.InputError, match='"C3" must have a stride of 8, but has 16'):
        kdet.as_backbone(network, maps={"C3": "stage4"})
    backbone = tiny_backbone()
    maps = {f"C{n}": backbone.output[f"C{n - 1}"] for n in (3, 4, 5)}
    with pytest.raises(kdet.InputError, match='"C3" must have a stride of 8, but has 4'):
        kdet.build("retinanet", ["a"], "small", keras.Model(backbone.inputs[0], maps))
    with pytest.raises(kdet.InputError, match=r"kdet\.as_backbone makes one"):
        kdet.build("retinanet", ["a"], "small", one_layer("vgg16"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mine", {}, "give its input scaling as `preprocess`"),
        ("mine", {"preprocess": np.sqrt}, "may only scale and shift"),
        ("efficientnetv2-s", {}, "include_preprocessing=True"),
        ("vgg16", {"maps": {"C3": "nothing"}}, "no layer 'nothing'"),
        ("vgg16", {"maps": {"P3": "nothing"}}, "unknown map 'P3'"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(kdet.InputError, match=message):
        kdet.as_backbone(one_layer(name), **options)
    with pytest.raises(kdet.InputError, match="takes a functional model"):
        kdet.as_backbone(applications.VGG16)
