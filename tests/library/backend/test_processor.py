"""Choices that depend on the processor, made for processors other than this one."""

import os
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import kdet
from kdet.backend import compiling, processor
from tests.helpers.support import tiny_backbone

ZEN_3 = "avx2"
ALDER_LAKE = "avx2 avx_vnni"
ZEN_4 = "avx2 avx512f avx512_vnni avx512_bf16"


@pytest.fixture
def pretend(monkeypatch):
    def use(flags, switch=None):
        monkeypatch.setattr(processor, "flags", lambda: frozenset(flags.split()))
        monkeypatch.setenv(processor.SWITCH, switch or "")
        if switch is None:
            monkeypatch.delenv(processor.SWITCH)

    return use


@pytest.mark.parametrize(
    ("flags", "switch", "slow", "bfloat16"),
    [
        (ZEN_3, None, False, False),
        (ZEN_3, "1", True, False),
        (ALDER_LAKE, None, True, False),
        (ALDER_LAKE, "0", False, False),
        (ZEN_4, None, False, True),
        (ZEN_4, "0", False, False),
        ("", "1", False, False),
    ],
)
def test_what_each_processor_gets(pretend, flags, switch, slow, bfloat16):
    pretend(flags, switch)
    assert (processor.is_slow_on_one_image(), processor.has_fast_bfloat16()) == (slow, bfloat16)


@pytest.mark.parametrize(
    ("limit", "slow", "bfloat16"),
    [("AVX2", True, False), ("avx512_core", False, False), ("AVX512_CORE_BF16", False, True)],
)
def test_a_limit_on_onednns_instructions_counts(pretend, monkeypatch, limit, slow, bfloat16):
    pretend(ZEN_4)
    monkeypatch.setenv(processor.LIMIT, limit)
    assert (processor.is_slow_on_one_image(), processor.has_fast_bfloat16()) == (slow, bfloat16)


@pytest.mark.parametrize(
    ("flags", "switch", "expected"),
    [(ALDER_LAKE, None, "0"), (ZEN_3, "1", "1"), (ZEN_3, None, None), (ZEN_4, None, None)],
)
def test_onednn_is_turned_off_only_where_it_is_slow_and_unasked(
    pretend, monkeypatch, flags, switch, expected
):
    pretend(flags, switch)
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    processor.avoid_slow_kernels()
    assert os.environ.get(processor.SWITCH) == expected


@pytest.mark.slow
@pytest.mark.one_backend
def test_once_it_is_too_late_to_turn_it_off_a_lone_picture_runs_beside_a_copy(
    pretend, monkeypatch, caplog
):
    model = kdet.build("retinanet", ["a"], "small", tiny_backbone(), image_size=64)
    picture = np.random.default_rng(0).integers(0, 255, (64, 64, 3), "uint8")
    (expected,) = kdet.predict(model, picture, score=0)
    pretend(ALDER_LAKE)
    processor.avoid_slow_kernels()
    assert processor.SWITCH not in os.environ
    monkeypatch.setattr(compiling, "run", run := Mock(wraps=compiling.run))
    (found,) = kdet.predict(model, picture, score=0)
    assert len(run.call_args.args[1]) == 2
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)
    model.rebuilt()
    assert "import kdet before" in caplog.text
