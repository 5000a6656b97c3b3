import keras
import numpy as np
import pytest
from PIL import Image

import kdet
from kdet import InputError
from kdet.detectors.multi_scale import sides_around, sides_for_run
from kdet.networks.backbones.resnet import resnet
from kdet.pipelines.training.crops import crop_for, side_for_crops
from kdet.pipelines.training.model_setup import detector_for
from kdet.pipelines.training.optimizer import make_optimizer
from kdet.pipelines.training.settings import TrainConfig
from kdet.weights.scales import amplify_weak_maps
from tests.helpers.datasets import scenes, write, write_yolo
from tests.helpers.support import ROOT, require_imagenet, tiny_backbone


def rates(optimizer, *steps):
    found = []
    for step in steps:
        optimizer.iterations.assign(step)
        found.append(float(optimizer.learning_rate))
    return found


def test_arguments_win_over_the_file_and_the_file_over_defaults(tmp_path):
    write(tmp_path / "c.yaml", "model: retinanet\nlearning_rate: 1e-3\nbatch_size: 2\nsteps: 9\n")
    config = TrainConfig.load(tmp_path / "c.yaml", {"batch_size": 4, "epochs": 7, "data": "d"})
    config = config.completed(25, 1e-4)
    assert (config.learning_rate, config.batch_size, config.epochs) == (0.001, 4, 7)
    assert (config.preset, config.weights) == ("paper", "imagenet")


def test_the_default_schedule_warms_up_and_decays():
    config = TrainConfig(model="retinanet", learning_rate=1.0, epochs=10).completed(100, 1e-4)
    expected = [0.01, 0.505, 1.0, 0.51, 0.02]
    assert rates(make_optimizer(config, 1000), 0, 50, 100, 550, 1000) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "epochs", "every"),
    [
        ({"model": "retinanet"}, 39, 4),
        ({"model": "rcnn", "preset": "small"}, 39, 4),
        ({"model": "yolov3"}, 39, 4),
        ({"model": "yolov2", "weights": "darknet19_448.conv.23"}, 39, 4),
        ({"model": "yolov2"}, 195, 20),  # there are no weights to fetch
        ({"model": "retinanet", "weights": "none"}, 195, 20),
        ({"model": "yolov2", "epochs": 3}, 3, 1),
    ],
)
def test_runs_from_scratch_are_longer_and_all_validate_about_ten_times(settings, epochs, every):
    config = TrainConfig(**settings).completed(26, 1e-4)
    assert (config.epochs, config.validate_every) == (epochs, every)


def test_the_average_keeps_up_at_first_and_spans_a_twentieth_of_the_run_later():
    config = TrainConfig(model="retinanet", weight_decay=0, epochs=4).completed(100, 1e-2)
    optimizer, weight, average = make_optimizer(config, 400), keras.Variable([0.0]), 0.0
    for step in range(400):
        optimizer.apply([np.float32([-1])], [weight])
        momentum = min(step / (step + 10), 0.95)
        average = momentum * average + (1 - momentum) * weight.numpy()[0]
        if step in (10, 399):
            optimizer.finalize_variable_values([found := keras.Variable([0.0])])
            assert found.numpy()[0] == pytest.approx(average, rel=1e-4)
            assert found.numpy()[0] > 0.8 * weight.numpy()[0]


def test_only_a_long_run_compiles_all_ten_sizes():
    sides = sides_around(416, 320 / 416, 608 / 416)
    assert sides_for_run(sides, 416, 1000) == [320, 416, 608]
    assert sides_for_run(sides, 416, 50_000) == list(range(320, 609, 32))


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_checkpoints_get_common_scales_and_keep_their_features(backbone, tmp_path):
    require_imagenet(backbone)
    data = kdet.load_dataset(write_yolo(tmp_path, scenes()))
    images = np.asarray(Image.open(ROOT / "docs/example.jpg").resize((128, 128)), "float32")[None]

    def rms(values):
        return np.sqrt(np.mean(np.square(values)))

    def started(recipe, optimizer):
        settings = {"weights": f"hf-hub:timm/{backbone}.{recipe}", "optimizer": optimizer}
        config = TrainConfig(model="retinanet", preset="small", backbone=backbone, **settings)
        network = detector_for(config, data, anchors=False)[0].get_backbone()
        return [rms(kernel) for kernel in network.trainable_weights], network(images)

    (own, before), (even, after) = started("tv_in1k", "sgd"), started("tv_in1k", "adamw")
    assert max(own) < 0.08
    assert even == pytest.approx([0.24] * len(own), rel=1e-4)
    usual = started("a1_in1k", "adamw")[1]
    for level in ("C2", "C3", "C4"):
        assert rms(before[level]) < rms(usual[level]) / 3
        assert 0.5 < rms(after[level]) / rms(usual[level]) < 2
        factor = rms(after[level]) / rms(before[level])
        np.testing.assert_allclose(after[level] / factor, before[level], atol=1e-4)
    np.testing.assert_allclose(after["C5"], before["C5"], atol=1e-3)


def test_a_backbone_that_ends_at_c4_is_amplified_too():
    backbone = resnet("resnet18", frozen_norm=True)
    model = kdet.FasterRCNN(["a"], backbone, width=8, head_width=8)
    images = np.random.default_rng(0).uniform(0, 255, (1, 32, 32, 3)).astype("float32")
    before = model.get_backbone()(images)["C4"].numpy()
    amplify_weak_maps(model.network)
    after = model.get_backbone()(images)["C4"].numpy()
    # Three norms with a gamma of 1 write to that map, and their gain becomes 3.
    np.testing.assert_allclose(after, before * 3**0.5, rtol=1e-3, atol=1e-2)


def test_the_papers_schedule():
    config = TrainConfig.load(ROOT / "examples/retinanet_paper.yaml", {"data": "coco"})
    config = config.completed(7393, 1e-4)
    optimizer = make_optimizer(config, 90_000)
    assert config.epochs == 13
    expected = [0.005, 0.01, 0.001, 0.0001]
    assert rates(optimizer, 249, 59_999, 60_000, 80_000) == pytest.approx(expected)


def test_sgd_decays_as_strongly_as_the_papers_l2():
    settings = {"schedule": "steps", "drop_steps": [999], "warmup_steps": 0, "learning_rate": 0.1}
    config = TrainConfig(model="retinanet", optimizer="sgd", weight_decay=0.002, **settings)
    optimizer = make_optimizer(config.completed(1, 1e-4), 1000)
    kernel, bias = keras.Variable([1.0], name="kernel"), keras.Variable([1.0], name="bias")
    weight, velocity = 1.0, 0.0
    for _ in range(150):
        optimizer.apply([np.zeros(1, "float32")] * 2, [kernel, bias])
        velocity = 0.9 * velocity + 0.002 * weight
        weight -= 0.1 * velocity
    assert kernel.numpy()[0] == pytest.approx(weight, rel=0.02)
    assert bias.numpy()[0] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", r"c\.yaml: epoch: unknown setting"),
        ("epochs: 0", r"c\.yaml: epochs: .*greater than 0"),
        ("max_detections: 2000000000", r"c\.yaml: max_detections: .*equal to 100000"),
        ("- epochs", r"c\.yaml: expected"),
        ("format_version: 2", r"c\.yaml: format_version"),
        ("drop_steps: [5]", "schedule: steps"),
    ],
)
def test_bad_settings_are_named(text, message, tmp_path):
    write(tmp_path / "c.yaml", text)
    with pytest.raises(InputError, match=message):
        TrainConfig.load(tmp_path / "c.yaml", {"model": "retinanet"})


@pytest.mark.parametrize(
    ("picture", "side", "settings", "expected"),
    [
        (640, 40, {}, (512, 256, 64)),
        (640, 100, {}, (416, 256, 43)),
        (640, 500, {}, (320, 0, 30)),  # large objects must stay whole
        (200, 10, {}, (320, 256, 30)),  # enlarging would add no detail
        (640, 40, {"crop": 0}, (320, 0, 30)),
        (640, 300, {"image_size": 640}, (640, 416, 38)),
    ],
)
def test_image_and_crop_sizes_follow_the_objects(picture, side, settings, expected, tmp_path):
    content = {s: {s: (picture, picture, [(0, [0, 0, side, side])])} for s in ("train", "val")}
    data = kdet.load_dataset(write_yolo(tmp_path, content))
    config = TrainConfig(model="retinanet", preset="small", weights="none", **settings)
    model, choices = detector_for(config, data)
    config = config.model_copy(update={"weights": "imagenet"}).completed(100, **choices)
    assert (model.image_size[0], config.crop, config.epochs) == expected


def test_the_small_ssd_trains_on_crops_unless_it_starts_from_a_network_of_one_size(tmp_path):
    content = {s: {s: (640, 640, [(0, [0, 0, 40, 40])])} for s in ("train", "val")}
    data = kdet.load_dataset(write_yolo(tmp_path, content))
    config = TrainConfig(model="ssd300", preset="small", weights="none")
    _, chosen = detector_for(config, data, given=tiny_backbone())
    assert (chosen["image_size"], chosen["crop"]) == ((512, 512), 256)
    start = kdet.SSD(["a"], tiny_backbone(), width=1 / 64, name="ssd300")
    _, chosen = detector_for(config.model_copy(update={"weights": "coco"}), data, given=start)
    assert (chosen["image_size"], chosen["crop"]) == ((300, 300), 0)
    with pytest.raises(InputError, match="not for a network of one size"):
        detector_for(config.model_copy(update={"crop": 128}), data, given=start)


def test_a_rare_class_of_large_objects_stays_whole(tmp_path):
    objects = [(0, [n, n, n + 30, n + 30]) for n in range(40)] + [(1, [0, 0, 600, 600])]
    data = kdet.load_dataset(
        write_yolo(tmp_path, {s: {s: (640, 640, objects)} for s in ("train", "val")})
    )
    assert (side_for_crops(data, 320, 256), crop_for(data, 320, 256)) == (320, 0)


def test_each_class_counts_the_same_for_the_image_size(tmp_path):
    objects = [(0, [n, n, n + 200, n + 200]) for n in range(40)] + [(1, [0, 0, 50, 50])]
    data = kdet.load_dataset(
        write_yolo(tmp_path, {s: {s: (640, 640, objects)} for s in ("train", "val")})
    )
    assert side_for_crops(data, 320, 256) == 416  # where 100 px of 640 are nearest to 64


@pytest.mark.parametrize("iou_targets", [False, True])
def test_a_new_box_loss_keeps_the_rest_of_a_detectors_loss(iou_targets):
    loss = kdet.losses.MultiTaskLoss(kdet.losses.FocalLoss(gamma=1.5), iou_targets=iou_targets)
    start = kdet.build("retinanet", ["a"], "small", tiny_backbone(), None, 64, loss=loss)
    new = kdet.build("retinanet", ["a"], weights=start, box_loss="diou", box_weight=3).objective
    assert (type(new.box_loss), new.box_weight) == (kdet.losses.DIoULoss, 3)
    assert (new.class_loss.gamma, new.iou_targets) == (1.5, iou_targets)
    start.objective.box_loss = kdet.losses.CIoULoss()
    new = kdet.build("retinanet", ["a"], weights=start, box_weight=3).objective
    assert (type(new.box_loss), new.box_weight) == (kdet.losses.CIoULoss, 3)


def test_a_box_loss_need_not_be_registered():
    class Own(kdet.losses.GIoULoss): ...

    model = kdet.build("retinanet", ["a"], "small", tiny_backbone(), None, 64, box_loss=Own())
    assert type(model.objective.box_loss) is Own and model.objective.iou_targets
