"""Compile the training step and prediction of each `paper` model for an H100, without a card.

Each is traced once, and compiled twice: with XLA's native kernels and with Triton's. A card's tuner
tries both. Every stage runs in a process of its own, with a time limit. Times are wall seconds,
with CPU seconds in brackets. docs/benchmarks.md says what to install, and what this cannot show.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))  # a checkout needs no install

TASKS = ("train", "predict")
KERNELS = ("native", "triton")
PLUGIN = "jax_cuda13_plugin"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all threads, and of ptxas
    device_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.seconds:.0f} ({self.cpu_seconds:.0f})"


class StageError(Exception):
    """A stage failed, or ran out of time."""


def timed(function: Callable[[], Any]) -> tuple[Any, Cost]:
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    result = function()
    return result, Cost(time.perf_counter() - start, sum(os.times()[:4]) - cpu_start)


def trace_here(file: str, model: str, task: str) -> Cost:
    from programs import tracer

    stablehlo, cost = timed(tracer(model, task))
    Path(file).write_text(stablehlo)
    return cost


def compile_here(file: str, kernels: str) -> Cost:
    from h100 import compile_program

    device_bytes, cost = timed(lambda: compile_program(Path(file).read_text(), kernels))
    return cost._replace(device_bytes=device_bytes)


STAGES: dict[str, Callable[..., Cost]] = {"trace": trace_here, "compile": compile_here}


def run_stage(limit: float, stage: str, *arguments: str) -> Cost:
    command = [sys.executable, __file__, "--here", stage, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    ) as child:
        try:
            output, errors = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            raise StageError(f"stopped after {limit:g} s") from None
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)  # the group, since ptxas may be what hangs
    if child.returncode:
        raise StageError(f"exit status {child.returncode}\n{errors}")
    return Cost(*json.loads(output.splitlines()[-1]))


def measure(model: str, task: str, kernels: list[str], limit: float) -> bool:
    """Print one row of the table, and tell whether every stage finished."""
    costs, problems = [], []
    print(f"{model:16}{task:8}", end="", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        file = os.path.join(folder, "program.mlir")
        stages = {"trace": ["trace", file, model, task]}
        stages |= {kind: ["compile", file, kind] for kind in kernels}
        for name, arguments in stages.items():
            try:
                costs.append(run_stage(limit, *arguments))
                print(f"{costs[-1]!s:>12}", end="", flush=True)
            except StageError as error:
                problems.append(f"{model} {task}, {name}: {error}")
                print(f"{'failed':>12}", end="", flush=True)
                if name == "trace":
                    break
    memory = max((cost.device_bytes for cost in costs), default=0)
    print(f"{memory / 1e9:9.2f} GB" if memory else "", flush=True)
    for problem in problems:
        print(problem, file=sys.stderr)
    return not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", nargs="+", help="MODEL or MODEL:PRESET; default: every `paper` one"
    )
    parser.add_argument("--task", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--backend", choices=("tensorflow", "jax"), default="tensorflow")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    parser.add_argument("--limit", type=float, default=300, help="seconds for each stage")
    parser.add_argument("--here", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        stage, *arguments = args.here
        print(json.dumps(STAGES[stage](*arguments)))
        return

    if importlib.util.find_spec(PLUGIN) is None:
        sys.exit("JAX's CUDA plugin is missing. docs/benchmarks.md says how to install it")
    # A card that is present stays unused, so that every machine compiles the same programs.
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # compiling needs no cuDNN
    os.environ["KERAS_BACKEND"] = "jax"  # for this import, since TensorFlow's is slow and noisy
    from kdet.detectors.catalog import MODELS

    os.environ["KERAS_BACKEND"] = args.backend
    models = args.model or list(MODELS)
    if unknown := [model for model in models if model.partition(":")[0] not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}; use {', '.join(MODELS)}")
    columns = ("trace", *args.kernels, "memory")
    print(f"{args.backend + ', H100':24}" + "".join(f"{column:>12}" for column in columns))
    finished = [
        measure(model, task, args.kernels, args.limit) for model in models for task in args.task
    ]
    if not all(finished):
        sys.exit(f"{finished.count(False)} of {len(finished)} programs did not compile")


if __name__ == "__main__":
    main()
