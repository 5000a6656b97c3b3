"""Runs the CLI in this process."""

from click.testing import CliRunner

from kdet.cli import main


def run(*arguments):
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def refusal(*arguments):
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code != 0
    assert not result.stdout
    return result.stderr.splitlines()[-1]
