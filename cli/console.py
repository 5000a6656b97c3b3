"""What reaches the screen: results on standard output, everything else on standard error."""

import atexit
import gc
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from kdet.errors import InputError
from kdet.storage.atomic import NO_ROOM, raising_no_room

if TYPE_CHECKING:
    from kdet.pipelines.inference.opening import Model

# What a device may add to run exports, by module. All of kdet would bring TensorFlow there.
_SMALL_PACKAGES = {
    "cv2": "opencv-python-headless",
    **dict.fromkeys(("faster_coco_eval", "joblib", "tqdm"), "faster-coco-eval joblib tqdm"),
    **dict.fromkeys(("jinja2", "matplotlib"), "jinja2 matplotlib"),
    "fsspec": "fsspec",
}


class Commands(click.Group):
    """Shows kdet's log, and turns a user's mistake into one message."""

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """In the order given, each with its help's first paragraph. Click sorts and cuts them."""
        summaries = [
            (name, " ".join((command.help or "").partition("\n\n")[0].split()))
            for name, command in self.commands.items()
        ]
        with formatter.section("Commands"):
            formatter.write_dl(summaries)

    def invoke(self, context: click.Context) -> Any:
        log, handler = logging.getLogger("kdet"), logging.StreamHandler()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        log.propagate = False
        try:
            with raising_no_room():
                return super().invoke(context)
        except InputError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:  # as in an installation that only runs exports
            missing = (error.name or "kdet").partition(".")[0]
            if missing == "kdet":
                raise
            remedy = "install kdet again without --no-deps to add all that it needs"
            if missing in _SMALL_PACKAGES:
                remedy = f"pip install {_SMALL_PACKAGES[missing]}"
            raise click.ClickException(f"this needs the module {missing}; {remedy}") from error
        except OSError as error:
            if error.filename is None and error.errno in NO_ROOM:
                raise click.ClickException(f"cannot write: {error.strerror}") from error
            if error.filename is None:
                raise
            raise click.ClickException(f"{error.filename}: {error.strerror}") from error
        finally:
            log.removeHandler(handler)
            log.propagate = True


def start_tensorflow() -> None:
    """Import TensorFlow and Keras without their chatter, unless TF_CPP_MIN_LOG_LEVEL is set."""
    gc.set_threshold(100_000)  # importing and tracing make millions of objects, and keep them
    atexit.register(gc.freeze)  # otherwise Python spends a second collecting them at exit
    with _quiet():
        import tensorflow as tf

        from kdet.backend.gpu import set_up_devices

        set_up_devices()
        tf.config.list_physical_devices()


def start_runtime(model: str) -> "Model | str":
    """`model` opened, if it runs without TensorFlow. Otherwise that starts, and it stays a path."""
    from kdet.pipelines.inference.opening import needs_tensorflow, open_model

    if needs_tensorflow(model):
        if find_spec("tensorflow") is None:  # the path may just be mistyped
            raise InputError(
                f"{model}: there is no LiteRT or ONNX export here, and any other model needs "
                "TensorFlow, which is not installed"
            )
        start_tensorflow()
        return model
    with _quiet():
        return open_model(model)


@contextmanager
def _quiet() -> Iterator[None]:
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    # The C++ code of TensorFlow and LiteRT writes some messages before any log level applies.
    screen = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(screen, 2)
        os.close(screen)
    for name in ("tensorflow", "absl", "huggingface_hub", "tf2onnx"):
        logging.getLogger(name).setLevel(logging.ERROR)


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot steer the terminal."""
    return text if text.isprintable() else ascii(text)[1:-1]


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def print_metrics(metrics: dict[str, Any]) -> None:
    def show(value: float | None) -> str:
        return "-" if value is None else f"{value:.3f}"

    # The log has already named the images that were left out.
    not_figures = ("per_class", "left_out", "score")
    overall = {key: show(metrics[key]) for key in metrics if key not in not_figures}
    classes = [
        (name, show(figures["AP"]), show(figures["AP50"]))
        for name, figures in metrics["per_class"].items()
        if figures["AP"] is not None
    ]
    print_table([("class", "AP", "AP50"), *classes])
    click.echo()
    print_table([list(overall), list(overall.values())])
