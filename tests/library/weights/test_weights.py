import json
import shutil

import huggingface_hub.constants
import keras
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import kdet
from kdet.networks.backbones.imagenet import (
    IMAGENET,
    IMAGENET_MEAN,
    IMAGENET_STD,
    PixelStatistics,
    statistics_of,
)
from kdet.networks.backbones.resnet import RESNETS
from kdet.networks.backbones.table import NETWORKS
from kdet.networks.darknet.backbones import BACKBONES
from kdet.weights.pretrained import YoloBackbone
from kdet.weights.timm import REPOSITORIES, REVISIONS, pixel_statistics
from tests.helpers.support import as_numpy, reference, require_imagenet
from tests.helpers.timm_reference import random_timm, stage_outputs

pytestmark = [pytest.mark.one_backend, pytest.mark.slow]

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 64, 96, 3)).astype("float32")
OWN_PIXELS = {"mean": [0.5, 0.2, 0.0], "std": [0.5, 0.3, 1.0]}
OWN_STATISTICS = 255 * np.array([OWN_PIXELS["mean"], OWN_PIXELS["std"]])
OWN_CONFIG = json.dumps({"architecture": "any", "pretrained_cfg": OWN_PIXELS})


def assert_same_features(ours, theirs, pixels=IMAGENET):
    torch, (mean, std) = reference("torch"), pixels
    planes = torch.tensor((IMAGES - mean) / std).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        maps = stage_outputs(theirs, planes)
    for level, expected in enumerate(maps, start=2):
        assert expected.std() > 0.01
        assert_allclose(ours[f"C{level}"], expected.permute(0, 2, 3, 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", RESNETS)
def test_resnet_from_a_local_file_matches_timm(name, tmp_path):
    theirs = random_timm(name, tmp_path / "w.safetensors").eval()
    ours = kdet.build_backbone(name, tmp_path / "w.safetensors")
    assert_same_features(as_numpy(ours(IMAGES, training=True)), theirs)  # batch norm is frozen


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_imagenet_resnet_matches_timm(name):
    timm = reference("timm")
    path = require_imagenet(name)
    theirs = timm.create_model(name, checkpoint_path=str(path)).eval()
    assert_same_features(as_numpy(kdet.build_backbone(name)(IMAGES)), theirs)


def test_live_batch_norm_matches_timm(tmp_path):
    theirs = random_timm("resnet18", tmp_path / "w.safetensors").train()
    ours = kdet.build_backbone("resnet18", None)
    ours.set_weights(kdet.build_backbone("resnet18", tmp_path / "w.safetensors").get_weights())
    assert_same_features(as_numpy(ours(IMAGES, training=True)), theirs)
    stem = ours.get_layer("conv1")
    assert_allclose(stem.moving_mean.numpy(), theirs.bn1.running_mean, atol=1e-5)
    assert_allclose(stem.moving_variance.numpy(), theirs.bn1.running_var, atol=1e-4)


@pytest.mark.parametrize(
    ("stored", "wanted", "message"),
    [
        ("resnet18", "resnet34", r"layer1\.2\.conv1\.weight is missing"),
        ("resnet34", "resnet18", r"no place for layer1\.2"),
        ("resnet18", "resnet50", r"layer1\.0\.conv1\.weight has shape"),
    ],
)
def test_weights_of_another_network_are_refused(stored, wanted, message, tmp_path):
    random_timm(stored, tmp_path / "w.safetensors")
    with pytest.raises(kdet.InputError, match=rf"w\.safetensors.*{message}"):
        kdet.build_backbone(wanted, tmp_path / "w.safetensors")


def test_an_unreachable_hub_stops_with_a_way_on(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(kdet.InputError, match=r"resnet18.*--weights FILE.*--weights none"):
        kdet.build("retinanet", ["a"], "small")


@pytest.mark.parametrize("repository", REPOSITORIES.values())
def test_the_default_weights_take_imagenets_mean_and_std(repository):
    config = reference("timm").get_pretrained_cfg(repository.removeprefix("timm/"))
    assert_allclose(255 * np.array([config.mean, config.std]), IMAGENET)


class Hub:
    """In place of the hub. It serves the files in `folder`, into a cache of the real layout."""

    commit = "c0ffee00" * 5

    def __init__(self, folder, cache):
        self.folder, self.cache, self.asked, self.online = folder, cache, [], True

    def download(self, repository, name, revision=None):
        self.asked.append((repository, name))
        revision = revision or self.commit
        if not self.online or revision != REVISIONS.get(repository, self.commit):
            raise ConnectionError
        home = self.cache / f"models--{repository.replace('/', '--')}"
        for part in ("refs", f"snapshots/{revision}", f".no_exist/{revision}"):
            (home / part).mkdir(parents=True, exist_ok=True)
        (home / "refs/main").write_text(revision)
        if not (self.folder / name).exists():
            (home / ".no_exist" / revision / name).touch()
        return str(shutil.copy(self.folder / name, home / "snapshots" / revision))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path, tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    (tmp_path / "config.json").write_text(OWN_CONFIG)
    return hub


def test_hub_weights_get_their_own_mean_and_std_offline_too(hub, tmp_path):
    theirs = random_timm("resnet18", hub.folder / "model.safetensors").eval()
    kdet.build("retinanet", ["a"], "small", weights="hf-hub:me/net").save(tmp_path / "m.keras")
    hub.online = False
    reopened = kdet.load_model(tmp_path / "m.keras").get_backbone()
    for ours in (reopened, kdet.build_backbone("resnet18", "hf-hub:me/net")):
        assert_same_features(as_numpy(ours(IMAGES)), theirs, OWN_STATISTICS)
    assert hub.asked == [("me/net", "model.safetensors"), ("me/net", "config.json")]


def test_cached_weights_load_without_their_config_and_warn(hub, caplog):
    random_timm("resnet18", hub.folder / "model.safetensors")
    kdet.build_backbone("resnet18")
    assert hub.asked == [(REPOSITORIES["resnet18"], "model.safetensors")]  # and not its config
    hub.online = False
    ours = kdet.build_backbone("resnet18", f"hf-hub:{REPOSITORIES['resnet18']}")
    assert_allclose(statistics_of(ours), IMAGENET)
    assert "(ConnectionError), so its weights get ImageNet's mean and std" in caplog.text


def test_a_config_that_does_not_exist_is_asked_for_once(hub, caplog):
    random_timm("resnet18", hub.folder / "model.safetensors")
    (hub.folder / "config.json").unlink()
    for _ in range(2):
        assert_allclose(statistics_of(kdet.build_backbone("resnet18", "hf-hub:me/net")), IMAGENET)
    assert hub.asked.count(("me/net", "config.json")) == 1
    assert caplog.text.count("ImageNet's mean and std") == 2


@pytest.mark.parametrize(
    ("config", "expected"),
    [(json.dumps(OWN_PIXELS), OWN_STATISTICS), ('{"epochs": 3}', IMAGENET), ("[]", IMAGENET)],
    ids=["older timm", "another program", "a list"],
)
def test_a_local_file_takes_only_timms_config(config, expected, tmp_path):
    (tmp_path / "config.json").write_text(config)
    assert_allclose(pixel_statistics(tmp_path / "w.safetensors"), expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"pretrained_cfg": {', "not valid timm config"),
        ('{"mean": [0, 0, 0]}', "'std' is missing"),
        ('{"mean": [0.5], "std": [0.5]}', "three numbers each"),
        ('{"mean": [0, 0, null], "std": [1, 1, 1]}', "three numbers each"),
        ('{"mean": [0, 0, 0], "std": [1, 0, 1]}', "std must be positive"),
    ],
)
def test_a_bad_config_is_refused(config, message, tmp_path):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "w.safetensors").touch()
    with pytest.raises(kdet.InputError, match=rf"config\.json.*{message}"):
        kdet.build_backbone("resnet18", tmp_path / "w.safetensors")


@pytest.mark.parametrize("name", NETWORKS)
def test_every_backbone_takes_a_mean_and_std(name):
    backbone = NETWORKS[name](True, pixels=PixelStatistics(*OWN_STATISTICS.tolist()))
    assert_allclose(statistics_of(backbone), OWN_STATISTICS)


def test_a_yolo_on_mobilenet_keeps_a_local_files_mean_and_std(tmp_path):
    random_timm("mobilenetv3_large_100", weights := tmp_path / "w.safetensors")
    (tmp_path / "config.json").write_text(OWN_CONFIG)
    kdet.build("yolov3", ["a"], "small", "mobilenetv3", weights).save(tmp_path / "m.keras")
    inside = kdet.load_model(tmp_path / "m.keras").network.get_layer("mobilenetv3")
    assert_allclose(statistics_of(inside), OWN_STATISTICS)


def test_a_yolo_on_a_resnet_folds_in_the_weights_own_mean_and_std(hub, tmp_path):
    torch, (mean, std) = reference("torch"), OWN_STATISTICS
    theirs = random_timm("resnet18", hub.folder / "model.safetensors").eval()
    with torch.no_grad():
        planes = torch.tensor((IMAGES - mean) / std).float().permute(0, 3, 1, 2)
        expected = theirs.bn1(theirs.conv1(planes)).permute(0, 2, 3, 1)
    kdet.build_backbone("resnet18", "hf-hub:me/net").save(tmp_path / "backbone.keras")
    for weights in ("hf-hub:me/net", tmp_path / "backbone.keras"):
        kdet.build("yolov3", ["a"], "small", weights=weights).save(tmp_path / "m.keras")
        network = kdet.load_model(tmp_path / "m.keras").network
        stem = as_numpy(keras.Model(network.inputs[0], network.get_layer("conv1").output)(IMAGES))
        assert_allclose(stem[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2], atol=1e-4)


def darknet53_features(model, training):
    """The maps "C1" to "C5", each of which is the input of the next stage or of the neck."""
    taps = BACKBONES["darknet53"]()[1]
    maps = {
        f"C{level}": model.network.get_layer(f"convolutional{taps[2**level] + 1}").input
        for level in range(1, 6)
    }
    return as_numpy(keras.Model(model.network.inputs[0], maps)(IMAGES, training=training))


def test_the_default_yolov3_starts_from_timms_darknet53(hub):
    theirs = random_timm("darknet53", hub.folder / "model.safetensors", calibrated=True)
    model = kdet.build("yolov3", ["a"])
    assert hub.asked == [("timm/darknet53.c2ns_in1k", "model.safetensors")]
    pixels = 255 * np.array([theirs.pretrained_cfg[key] for key in ("mean", "std")])
    assert_same_features(darknet53_features(model, training=True), theirs, pixels)

    trained = {}
    for weight in model.trainable_weights:
        layer = weight.path.split("/")[-2]
        trained.setdefault(int(layer.removeprefix("convolutional")), []).append(weight.name)
    assert min(trained) == 12  # the convolution from stride 4 to 8
    assert [names for index, names in trained.items() if index < 75] == [["kernel"]] * 43
    assert trained[75] == ["kernel", "gamma", "beta"]


def test_darknet53_keeps_its_slope_mean_and_std_in_a_file_and_for_other_classes(hub, tmp_path):
    theirs = random_timm("darknet53", hub.folder / "model.safetensors", calibrated=True)
    model = kdet.build("yolov3-spp", ["a"], "small", "darknet53", "hf-hub:me/net")
    model.save(tmp_path / "m.keras")
    other = kdet.build("yolov3-spp", ["b", "c"], weights=tmp_path / "m.keras", freeze=0)
    assert_same_features(darknet53_features(other, training=True), theirs, OWN_STATISTICS)
    assert other.network.get_layer("convolutional0").trainable


@pytest.mark.parametrize("weights", [None, "darknet53.conv.74"])
def test_without_timms_weights_darknet53_is_darknets(weights):
    assert YoloBackbone("darknet53", weights).sections() == BACKBONES["darknet53"]()


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("darknet53", r"not weights for darknet53: stem\.conv1\.conv\.weight is missing"),
        ("darknet19", "darknet19 takes Darknet files, not timm's"),
    ],
)
def test_a_darknet_refuses_other_timm_weights(backbone, message, tmp_path):
    safetensors.numpy.save_file({"conv1.weight": np.ones(1)}, tmp_path / "w.safetensors")
    with pytest.raises(kdet.InputError, match=message):
        kdet.build("yolov3", ["a"], "small", backbone, tmp_path / "w.safetensors")


@pytest.mark.parametrize(
    ("name", "size"), [("mobilenetv3", "large"), ("mobilenetv3-small", "small")]
)
def test_imagenet_mobilenet_matches_timm(name, size):
    torch, path = reference("torch"), require_imagenet(name)
    theirs = (
        reference("timm").create_model(f"mobilenetv3_{size}_100", checkpoint_path=str(path)).eval()
    )
    maps, blocks = [], theirs.blocks
    if size == "large":
        levels = [blocks[stage][0].bn1 for stage in (1, 2, 3, 5)]
    else:
        levels = [theirs.bn1, *(blocks[stage][0].bn1 for stage in (1, 2, 4))]
    for layer in (*levels, blocks[-1]):
        layer.register_forward_hook(lambda *seen: maps.append(seen[-1].permute(0, 2, 3, 1)))
    with torch.no_grad():
        theirs(torch.tensor((IMAGES - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2))
    ours = as_numpy(kdet.build_backbone(name)(IMAGES))
    assert len(maps) == len(ours)
    for level, expected in enumerate(maps, start=1):
        assert_allclose(
            ours[f"C{level}"], expected, atol=2e-3 if size == "large" else 1e-3, rtol=1e-4
        )


def test_the_small_mobilenets_gates_stay_fixed_under_frozen_norms(tmp_path):
    def gates(backbone):
        weights = (layer.trainable_weights for layer in backbone.layers if "-se-" in layer.name)
        return sum(map(len, weights))

    assert gates(kdet.build_backbone("mobilenetv3-small", None)) == 36
    require_imagenet("mobilenetv3-small")
    model = kdet.build("retinanet", ["a"], "nano", image_size=64, freeze=0)
    model.save(tmp_path / "m.keras")
    for each in (model, kdet.load_model(tmp_path / "m.keras")):
        assert gates(each.get_backbone()) == 0 < len(each.get_backbone().trainable_weights)
        assert not any("-se-" in variable.path for variable in each.trainable_variables)


def test_dinov2_matches_timm_on_the_image_shrunk_to_its_patches():
    torch, path = reference("torch"), require_imagenet("dinov2")
    options = {"checkpoint_path": str(path), "dynamic_img_size": True}
    theirs = reference("timm").create_model("vit_small_patch14_dinov2", **options).eval()
    image = np.random.default_rng(0).uniform(0, 255, (1, 96, 160, 3)).astype("float32")
    with torch.no_grad():
        planes = torch.tensor((image - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)
        shrunk = torch.nn.functional.interpolate(planes, (84, 140), mode="bilinear")
        maps = theirs.forward_intermediates(shrunk, [5, 8, 11], norm=True, intermediates_only=True)
    backbone = kdet.build_backbone("dinov2")
    expected = torch.cat(maps, 1).permute(0, 2, 3, 1)
    assert_allclose(as_numpy(backbone(image))["C4"], expected, atol=1e-3)
    trained = [layer.name for layer in backbone.layers if layer.trainable_weights]
    assert trained == [*(f"blocks-{n}" for n in range(6, 12)), "map"]


def test_fast_rcnn_and_ssd_start_from_vgg16s_dense_layers():
    torch, path = reference("torch"), require_imagenet("vgg16")
    theirs = reference("timm").create_model("vgg16", checkpoint_path=str(path)).eval()
    image = np.random.default_rng(0).uniform(0, 255, (1, 112, 112, 3)).astype("float32")
    with torch.no_grad():
        planes = torch.tensor((image - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)
        expected = theirs.pre_logits(theirs.features[:-1](planes)).flatten(1)
    model = kdet.build("fast-rcnn", ["a"])
    whole_map = np.float32([[[0, 0, 96, 96]]])  # seven cells, one for each bin
    ours = model.part("head", model.part("pool", model.maps(image, False), whole_map))
    assert_allclose(ours, expected, atol=1e-3)
    frozen = [layer.name for layer in model.get_backbone().layers if layer.non_trainable_weights]
    assert frozen == ["features-0", "features-2", "features-5", "features-7"]

    conv6 = kdet.build("ssd300", ["a"]).network.get_layer("conv6").kernel.numpy()
    fc6 = theirs.pre_logits.fc1.weight.detach()
    assert_allclose(conv6.transpose(3, 2, 0, 1), fc6[::4, :, ::3, ::3])


@pytest.mark.parametrize("name", ["retinanet", "yolov3", "faster-rcnn-fpn", "fast-rcnn", "rcnn"])
def test_other_detectors_take_mobilenet_with_its_weights(name):
    require_imagenet("mobilenetv3")
    model = kdet.build(name, ["a"], "small", "mobilenetv3")
    inside = model.network.get_layer("mobilenetv3") if "yolo" in name else model.get_backbone()
    assert_allclose(inside(IMAGES)["C4"], kdet.build_backbone("mobilenetv3")(IMAGES)["C4"])


@pytest.mark.parametrize(
    ("name", "backbone"), [("faster-rcnn-fpn", None), ("yolov3", None), ("yolov3", "mobilenetv3")]
)
def test_frozen_stages_are_kept_in_the_config_and_can_be_thawed(name, backbone):
    def frozen(model):
        copy = type(model).from_config(model.get_config())
        kernels = [w.path.split("/")[-2] for w in copy.non_trainable_weights if w.name == "kernel"]
        return sorted(kernels)

    model = kdet.build(name, ["a"], "small", backbone, None, freeze=3)
    if backbone:
        assert frozen(model)[-2:] == ["blocks-3-0-conv_pw", "conv_stem"]
    else:
        assert {layer[:6] for layer in frozen(model)} == {"conv1", "layer1", "layer2"}
        assert len(frozen(model)) == 10
    assert frozen(kdet.build(name, ["b"], weights=model)) == frozen(model)
    assert not frozen(kdet.build(name, ["a"], weights=model, freeze=0))
