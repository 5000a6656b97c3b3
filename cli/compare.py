import json
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from kdet.cli.console import print_table, printable
from kdet.storage.paths import unused_path


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--plot",
    metavar="FILE",
    help="A new .png, .svg or .pdf for the AP curves. [default: compare.png, numbered if taken]",
)
@click.option("--no-plot", is_flag=True, help="Only print.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the curves' points.")
def compare(runs: tuple[str, ...], plot: str | None, no_plot: bool, as_json: bool) -> None:
    """Compare training runs by AP, time, size and settings, and plot their curves."""
    if no_plot and plot is not None:
        raise click.UsageError("Give either --plot or --no-plot.")
    from kdet.pipelines.scoring.run_comparison import compare_runs

    if plot is None and not no_plot:
        plot = str(unused_path(Path("compare.png")))
    summaries = compare_runs(runs, plot)
    if as_json:
        click.echo(json.dumps(summaries, default=str))
    else:
        _print(summaries)
    if plot is not None:
        click.echo(f"Saved the curves in {plot}", err=True)


def _print(summaries: list[dict[str, Any]]) -> None:
    """A column for each run, since two runs may differ in a dozen settings."""
    columns = [_figures(summary) for summary in summaries]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    if len({summary["device"] for summary in summaries} - {None}) > 1:
        rows.append(["device", *(_text(summary["device"]) for summary in summaries)])
    if keys := summaries[0]["settings"]:
        rows.append([""] * len(rows[0]))
        rows += [[str(key), *(_text(s["settings"][key]) for s in summaries)] for key in keys]
    print_table([[printable(cell) for cell in row] for row in rows])


def _figures(summary: dict[str, Any]) -> dict[str, str]:
    ap, ap50, seconds, size = (summary[key] for key in ("AP", "AP50", "seconds", "bytes"))
    return {
        "": summary["run"] if summary["finished"] else f"{summary['run']} (unfinished)",
        "AP": "-" if ap is None else f"{ap:.3f}",
        "AP50": "-" if ap50 is None else f"{ap50:.3f}",
        "time": "-" if seconds is None else str(timedelta(seconds=round(seconds))),
        "size": "-" if size is None else f"{size / 1e6:.1f} MB",
        "epochs done": str(summary["epochs"]),
    }


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict):
        return ", ".join(key if key == name else f"{key}={name}" for key, name in value.items())
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    return "-" if value is None else str(value)
