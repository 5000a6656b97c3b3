import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import kdet
from kdet.networks.imagenet import IMAGENET_MEAN, IMAGENET_STD
from kdet.networks.resnet import RESNETS
from tests.support import as_numpy, reference, require_imagenet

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
