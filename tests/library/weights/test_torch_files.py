"""The reader of `torch.save`'s files, against `torch.load`."""

import argparse
import collections
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kdet import InputError
from kdet.weights.torch_files import WRAPPERS, read_checkpoint
from tests.helpers.support import reference

pytestmark = pytest.mark.one_backend


@pytest.fixture
def torch():
    module = reference("torch")
    module.manual_seed(0)
    return module


@pytest.fixture(params=["zip", "legacy"])
def save(request, torch, tmp_path):
    def saved(content, **options):
        options["_use_new_zipfile_serialization"] = request.param == "zip"
        torch.save(content, tmp_path / "m.pth", **options)
        return tmp_path / "m.pth"

    return saved


class Call:
    """Is pickled as a call of `function`."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    for key, tensor in theirs.items():
        assert_array_equal(ours[key], tensor.detach().float().numpy(), key, strict=True)


def test_views_and_types_match_torch(torch, save):
    whole = 50 * torch.randn(4, 5, 6)
    labelled = torch.randn(2)
    labelled.note = "an attribute"
    marked = torch.nn.Parameter(torch.randn(2))
    marked.no_decay = True
    state = {
        "whole": whole,
        "same": whole,
        "permuted": whole.permute(2, 0, 1),
        "sliced": whole[1:, ::2, 3:],
        "last value": whole[-1, -1, -1],
        "expanded": whole[0, 0].expand(3, 6),
        "empty": torch.empty(0, 3),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "labelled": labelled,
        "marked": marked,
    }
    floats = ("float64", "float16", "bfloat16")
    for name in (*floats, "int64", "int32", "int16", "int8", "uint8", "bool"):
        state[name] = whole.to(getattr(torch, name))[1:].transpose(0, 2)
    path = save(state)
    ours = read_checkpoint(path)
    assert_same(ours, torch.load(path, weights_only=False))
    assert np.shares_memory(ours["whole"], ours["sliced"])


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_training_checkpoint_gives_only_the_model(wrapper, protocol, torch, save):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [16, 22])
    model(torch.randn(2, 3, 5, 5)).square().sum().backward()
    optimizer.step()
    scheduler.step()
    arguments = argparse.Namespace(
        out=Path("runs"), device=torch.device("cpu"), dtype=torch.bfloat16, tags={"a"}, raw=b"\xff"
    )
    content = {
        "optimizer": optimizer.state_dict(),
        wrapper: torch.nn.ModuleDict({"module": model}).state_dict(),
        "lr_scheduler": scheduler.state_dict(),
        "args": arguments,
        "size": torch.Size([3, 4]),
        "random": (torch.get_rng_state(), np.random.get_state()),
        "counts": torch.zeros(3, dtype=torch.uint16),
        "best": np.float64(0.4),
    }
    assert_same(read_checkpoint(save(content, pickle_protocol=protocol)), model.state_dict())


def test_storages_saved_from_a_gpu_are_read(torch, save, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    path = save({"a": torch.randn(3, 2)})
    assert b"cuda:3" in path.read_bytes()
    assert_same(read_checkpoint(path), torch.load(path, "cpu", weights_only=False))


def test_a_big_endian_archive_matches_torch(torch, tmp_path):
    state = {"a": torch.randn(5), "b": torch.randn(5).bfloat16()}
    torch.save(state, tmp_path / "m.pth")
    changed = {"m/byteorder": b"big"}
    for key, tensor in enumerate((state["a"], state["b"].view(torch.int16))):
        changed[f"m/data/{key}"] = tensor.numpy().byteswap().tobytes()
    path = tmp_path / "big.pth"
    with zipfile.ZipFile(tmp_path / "m.pth") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, changed.get(name, old.read(name)))
    assert_same(read_checkpoint(path), state)
    assert_same(read_checkpoint(path), torch.load(path, weights_only=False))


def test_no_code_from_the_file_runs(torch, save, tmp_path):
    trace = tmp_path / "trace"
    path = save({"model": {"a": torch.ones(1)}, "more": Call(open, str(trace), "w")})
    with pytest.raises(InputError, match=r"holds more than tensors \(it asks for _?io\.open\)"):
        read_checkpoint(path)
    assert not trace.exists()
    torch.load(path, weights_only=False)["more"].close()
    assert trace.exists()


def test_a_whole_model_is_refused_by_name(torch, save):
    with pytest.raises(InputError, match=r"linear\.Linear.*model\.state_dict\(\)"):
        read_checkpoint(save(torch.nn.Linear(2, 2)))


@pytest.mark.parametrize("content", [[1], {"epoch": 3}, {"model": None}])
def test_a_file_without_a_state_dict_is_refused(content, save):
    with pytest.raises(InputError, match="not a state_dict, nor has one under model"):
        read_checkpoint(save(content))


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "message"),
    [
        (0, (7,), (1,), "a reaches past the end"),
        (1, (2, 3), (3, 1), "a reaches past the end"),
        (6, (), (), "a reaches past the end"),
        (0, (2,), (2**62,), "a reaches past the end"),
        (-1, (2,), (1,), "a has an impossible"),
        (0, (2,), (-1,), "a has an impossible"),
        (0, (2, 3), (1,), "damaged"),
        (0, (10**6, 10**6), (0, 0), "a is larger than the file"),
    ],
)
def test_a_view_must_lie_in_its_storage(offset, shape, strides, message, torch, save):
    rebuild, (storage, *_) = torch.ones(6).__reduce_ex__(2)
    view = Call(rebuild, storage, offset, shape, strides, False, collections.OrderedDict())
    with pytest.raises(InputError, match=message):
        read_checkpoint(save({"a": view}))


def test_a_file_that_is_cut_anywhere_is_refused(torch, save):
    path = save({"a": torch.ones(3), "b": torch.ones(2, 2).half()})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"m\.pth: damaged"):
            read_checkpoint(path)


def test_a_changed_byte_gives_arrays_or_one_line_of_error(torch, save):
    path = save({"a": torch.ones(3), "b": torch.ones(2, 2).half()})
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            assert all(array.dtype == "float32" for array in read_checkpoint(path).values())
        except InputError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > len(whole) / 4


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"<html>Not found</html>", "damaged"),
        (pickle.dumps({"a": 1}), "torch.save did not write it"),
        (b"\x80\x02}r\x00\x00\x10\x00.", "misnumbered"),  # a dict, as object number 2 ** 20
    ],
)
def test_other_files_are_refused(content, reason, tmp_path):
    (tmp_path / "m.pth").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        read_checkpoint(tmp_path / "m.pth")
