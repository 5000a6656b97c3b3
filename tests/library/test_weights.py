import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import kdet
from kdet.networks.imagenet import IMAGENET_MEAN, IMAGENET_STD
from kdet.networks.resnet import RESNETS
from tests.support import as_numpy, reference, require_imagenet

pytestmark = pytest.mark.one_backend

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 64, 96, 3)).astype("float32")


def assert_same_features(ours, theirs):
    torch = reference("torch")
    planes = torch.tensor((IMAGES - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        maps = theirs.forward_intermediates(planes, intermediates_only=True)[1:]
    for level, expected in enumerate(maps, start=2):
        assert expected.std() > 0.01
        assert_allclose(ours[f"C{level}"], expected.permute(0, 2, 3, 1), atol=1e-3, rtol=0)


def random_timm(name, path):
    torch = reference("torch")
    torch.manual_seed(0)
    model = reference("timm").create_model(name)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                values.data.uniform_(0.3, 0.6)
    safetensors.numpy.save_file({k: v.numpy() for k, v in model.state_dict().items()}, path)
    return model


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
    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(kdet.InputError, match=r"resnet18.*--weights FILE.*--weights none"):
        kdet.build("retinanet", ["a"], "small")


def test_imagenet_mobilenet_matches_timm():
    torch, path = reference("torch"), require_imagenet("mobilenetv3")
    theirs = (
        reference("timm").create_model("mobilenetv3_large_100", checkpoint_path=str(path)).eval()
    )
    maps = []
    for layer in (*(theirs.blocks[stage][0].bn1 for stage in (1, 2, 3, 5)), theirs.blocks[6]):
        layer.register_forward_hook(lambda *seen: maps.append(seen[-1].permute(0, 2, 3, 1)))
    with torch.no_grad():
        theirs(torch.tensor((IMAGES - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2))
    ours = as_numpy(kdet.build_backbone("mobilenetv3")(IMAGES))
    assert len(maps) == len(ours)
    for level, expected in enumerate(maps, start=1):
        assert_allclose(ours[f"C{level}"], expected, atol=2e-3, rtol=1e-4)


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
