import numpy as np

from kdet import load_dataset
from kdet.pipelines.datasets.demo import CLASS_NAMES, write_demo_dataset
from tests.helpers.support import iou


def test_the_built_in_dataset_is_varied_and_repeatable(tmp_path):
    first, second = (
        load_dataset(write_demo_dataset(tmp_path / name, {"train": 40, "val": 2})) for name in "ab"
    )
    truths = [record.truth for record in first.splits["train"]]
    assert set(np.concatenate([truth.labels for truth in truths])) == set(range(len(CLASS_NAMES)))
    areas = np.concatenate([truth.areas for truth in truths])
    assert areas.max() > 16 * areas.min()
    assert any(len(truth.labels) == 0 for truth in truths)
    overlaps = [iou(a, b) for t in truths for n, a in enumerate(t.boxes) for b in t.boxes[:n]]
    assert sum(overlap > 0.1 for overlap in overlaps) >= 10
    assert first.splits["val"][1].path.read_bytes() == second.splits["val"][1].path.read_bytes()
