"""Runs a user's scripts in this process, to see which kernels they launch."""

from __future__ import annotations

import argparse
import contextlib
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from hipsr_dsl.errors import HipsrError
from hipsr_dsl.jit.recording import Launch, watch_launches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a script, or a directory of them"
    )
    parser.add_argument(
        "--args", nargs=argparse.REMAINDER, default=[], help="pass all that follows to the scripts"
    )


def run_watched(arguments: argparse.Namespace, watcher: Callable[[Launch], None]) -> list[str]:
    """Returns those that failed. Their own output goes to stderr, which leaves stdout to the report."""
    scripts = [script for path in arguments.paths for script in _scripts_at(path)]
    with watch_launches(watcher), contextlib.redirect_stdout(sys.stderr):
        return [str(script) for script in scripts if not _succeeds(script, arguments.args)]


def _scripts_at(path: Path) -> list[Path]:
    if not path.exists():
        raise HipsrError(f"{path} does not exist")
    return sorted(path.glob("[!_.]*.py")) if path.is_dir() else [path]


def _succeeds(script: Path, arguments: list[str]) -> bool:
    saved = sys.argv, sys.path.copy()
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        if isinstance(exit.code, str):
            print(exit.code)
        return not exit.code
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        return False
    finally:
        sys.argv, sys.path[:] = saved
    return True
