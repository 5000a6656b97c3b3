"""Check what only long or many runs show: python long_runs.py kills|memory DATASET

kills: SIGKILL a run at 20 random moments, a quarter of them during a save, resuming it each time,
and compare its last weights with those of a run that was left alone.
memory: the process's memory after each of 50 epochs, all validated.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KILLS, EPOCHS = 20, 50
SETTINGS = "model: retinanet\npreset: small\nbackbone: resnet18\nimage_size: 64\n"


def start(scratch: Path, data: str, name: str, *more: str) -> subprocess.Popen[str]:
    options = ["--config", scratch / "settings.yaml", "--data", data, "--out", scratch / name]
    command = [sys.executable, "-m", "kdet", "train", *map(str, options), *more]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen[str]) -> None:
    messages = process.communicate()[1]
    if process.returncode:
        sys.exit(messages)


def kills(scratch: Path, data: str) -> None:
    timing = "epochs: 12\nvalidate_every: 4\ncheckpoint_minutes: 0.02\n"
    (scratch / "settings.yaml").write_text(SETTINGS + timing)
    began, whole = time.monotonic(), start(scratch, data, "whole")
    while not (scratch / "whole/checkpoint/latest.npz").exists() and whole.poll() is None:
        time.sleep(0.1)
    longest = 1.2 * (time.monotonic() - began)  # so that kills fall in start-up and in training
    finish(whole)
    moments = random.Random(0)
    for kill in range(KILLS):
        process, wait = start(scratch, data, "killed", "--resume"), moments.uniform(0, longest)
        stale = set(scratch.glob("killed/**/.partial-*/*"))
        time.sleep(wait)
        while kill % 4 == 3 and process.poll() is None:
            if set(scratch.glob("killed/checkpoint/.partial-*/*")) - stale:
                break
            time.sleep(0.005)
        if process.poll() is not None:
            sys.exit(f"the run ended by itself:\n{process.communicate()[1]}")
        process.kill()
        said = process.communicate()[1].splitlines() or [""]
        saving = [path.name for path in set(scratch.glob("killed/**/.partial-*/*")) - stale]
        print(f"{kill + 1:2} after {wait:4.1f} s, saving {saving}: {said[-1][-60:]}", flush=True)
    finish(start(scratch, data, "killed", "--resume"))

    import kdet

    a, b = (
        kdet.load_model(scratch / run / "last.keras").get_weights() for run in ("whole", "killed")
    )
    print("greatest difference:", max(abs(x - y).max() for x, y in zip(a, b, strict=True)))


def memory(scratch: Path, data: str) -> None:
    timing = f"epochs: {EPOCHS}\nvalidate_every: 1\npatience: 0\n"
    (scratch / "settings.yaml").write_text(SETTINGS + timing)
    process, sizes = start(scratch, data, "run"), []
    for line in process.stderr:
        if line.startswith("epoch"):
            resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])
            sizes.append(int(resident) // 1024)
    finish(process)
    print("MB after each epoch:", *sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("kills", "memory"))
    parser.add_argument("data")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"kills": kills, "memory": memory}[arguments.check](Path(folder), arguments.data)
