"""What this machine's processor can do, and whether TensorFlow uses oneDNN's kernels on it."""

import logging
import os
import platform
import re
import sys
from functools import cache
from pathlib import Path

SWITCH = "TF_ENABLE_ONEDNN_OPTS"
LIMIT = "ONEDNN_MAX_CPU_ISA"


@cache
def _cpuinfo() -> str:
    """Empty except on Linux."""
    file = Path("/proc/cpuinfo")
    return file.read_text() if file.exists() else ""


@cache
def flags() -> frozenset[str]:
    """Holds the names of its instruction sets."""
    return frozenset(_cpuinfo().split())


def name() -> str:
    found = re.search(r"model name\s*: (.*)", _cpuinfo())
    return found[1] if found else platform.machine()


def uses_onednn() -> bool:
    """On x86, TensorFlow's default is to use it where there are instructions for networks."""
    if SWITCH in os.environ:
        return os.environ[SWITCH].lower() in ("1", "true")
    return not flags().isdisjoint({"avx_vnni", "avx512_vnni", "avx512_bf16"})


def _allowed_flags() -> frozenset[str]:
    """The `flags`, without the instruction sets that `LIMIT` forbids oneDNN to use."""
    limit = os.environ.get(LIMIT, "").upper()
    if limit.startswith("AVX2") or limit in ("SSE41", "AVX"):
        return flags() - {"avx512f", "avx512_bf16"}
    return flags() - {"avx512_bf16"} if limit in ("AVX512_CORE", "AVX512_CORE_VNNI") else flags()


def has_fast_bfloat16() -> bool:
    """Only oneDNN's kernels, on processors with the instructions, beat float32."""
    return uses_onednn() and "avx512_bf16" in _allowed_flags()


def is_slow_on_one_image() -> bool:
    """For a batch of one, TensorFlow 2.22 asks oneDNN for a layout that has no AVX2 kernels.

    The reference code that runs in their place takes hundreds of times as long.
    """
    return uses_onednn() and "avx2" in flags() and "avx512f" not in _allowed_flags()


def avoid_slow_kernels() -> None:
    """Turn oneDNN off where it is slow, unless the user has chosen. TensorFlow reads this once."""
    if is_slow_on_one_image() and "tensorflow" not in sys.modules:
        os.environ.setdefault(SWITCH, "0")


@cache
def warn_of_slow_kernels() -> None:
    logging.getLogger(__name__).warning(
        "On this processor, TensorFlow's oneDNN is very slow on a batch of one image. To turn it "
        f"off, import kdet before Keras and TensorFlow, or set {SWITCH}=0"
    )
