"""Runs a user's scripts as each target, to see which kernels they launch there.

Libraries ask once which GPU they have, as they are imported. So each GPU gets a process of its own.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from hipsr_dsl import settings
from hipsr_dsl.cli.text import escape_what_cannot_be_encoded, print_message
from hipsr_dsl.core.source_lines import has_inline_assembly
from hipsr_dsl.core.targets import GpuTarget, Target, find_target
from hipsr_dsl.errors import CompileError, DeviceError, HipsrError, OutOfResources, StaticAssertionError
from hipsr_dsl.integrations.pretend.switch import pretending
from hipsr_dsl.integrations.triton.switch import with_stand_in
from hipsr_dsl.jit.autotune.autotuner import Autotuner
from hipsr_dsl.jit.launchable import Launchable
from hipsr_dsl.jit.recording import Launch, watch_launches
from hipsr_dsl.runtime.drivers import DRIVERS

DOES_NOT_FIT = (OutOfResources, StaticAssertionError)  # An autotuner passes over such a configuration.
_WORKER = "import sys, hipsr_dsl.cli.scripts as scripts; scripts.work(*sys.argv[1:])"


class Observer(Protocol):
    """It is sent to the scripts' process, and its result comes back."""

    def see(self, launch: Launch) -> None: ...

    def choose(self, candidates: Iterator[Launch]) -> int | None:
        """Which of an autotuner's configurations is to run, with no timing. None leaves that to the tuner."""

    def result(self) -> Any: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a script, or a directory of them"
    )
    parser.add_argument(
        "--args", nargs=argparse.REMAINDER, default=[], help="pass all that follows to the scripts"
    )


def targets_in(arguments: argparse.Namespace) -> list[Target]:
    names = (name for listed in arguments.target or () for name in listed.split(","))
    return list(dict.fromkeys(map(find_target, names)))


def is_pretended(target: Target | None) -> bool:
    """A GPU that this machine has is used as it is, so that tuning means something."""
    if not isinstance(target, GpuTarget):
        return False
    with contextlib.suppress(DeviceError):
        here = (find_target(each.target) for each in DRIVERS[target.vendor].devices())
        return not any(isinstance(gpu, GpuTarget) and gpu.runs(target) for gpu in here)
    return True


def observe(
    arguments: argparse.Namespace, target: Target | None, observer: Observer
) -> tuple[Any, list[str]]:
    """The observer's result, and the scripts that failed. Their output goes to stderr."""
    scripts = [script for path in arguments.paths for script in _scripts_at(path)]
    environment = with_stand_in(os.environ) | {"HIPSR_PRETEND": ""}  # This may itself be pretending.
    if target and is_pretended(target):
        environment = pretending(target.name, environment | {"HIPSR_TARGET": ""})
    with tempfile.TemporaryDirectory() as folder:
        job, answer = Path(folder, "job"), Path(folder, "answer")
        job.write_bytes(pickle.dumps((observer, scripts, arguments.args)))
        command = [sys.executable, "-u", "-c", _WORKER, job, answer]
        output = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "encoding": "utf-8",
            "errors": "replace",
        }
        with subprocess.Popen(command, env=environment, **output) as worker:  # type: ignore[call-overload]
            for line in worker.stdout:
                print_message(line.removesuffix("\n"))
        if not answer.exists():
            raise HipsrError(f"the scripts' process ended early, with status {worker.returncode}")
        if isinstance(outcome := pickle.loads(answer.read_bytes()), HipsrError):
            raise outcome
        return outcome


def work(job: str, answer: str) -> None:
    """In the scripts' process. Its output is a pipe, whose default encoding may lack characters."""
    escape_what_cannot_be_encoded("utf-8")
    observer, scripts, arguments = pickle.loads(Path(job).read_bytes())
    _show_configurations(observer.choose)
    if pretended := settings.pretended_gpu():
        _pass_over_assembly(pretended)
    with watch_launches(observer.see):
        failed = [str(script) for script in scripts if not _succeeds(script, arguments)]
    try:
        outcome = observer.result(), failed
    except HipsrError as error:
        outcome = error  # type: ignore[assignment]
    Path(answer).write_bytes(pickle.dumps(outcome))


def _show_configurations(choose: Callable[[Iterator[Launch]], int | None]) -> None:
    run = Autotuner.run

    def choose_and_run(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        arguments = tuner._named(args, kwargs)
        key, _ = tuner._identify(arguments)
        if len(tuner.configs) > 1 and key not in tuner.cache and not kwargs.get("warmup"):
            configs = tuner._candidates(args, kwargs)
            if (position := choose(tuner._launches(configs, args, kwargs))) is not None:
                tuner.cache[key] = configs[position]
        return run(tuner, *args, **kwargs)

    Autotuner.run = choose_and_run  # type: ignore[method-assign, assignment]


def _pass_over_assembly(target: str) -> None:
    """The CPU cannot stand in for a GPU's own instructions. The script goes on to its other kernels."""
    launch, told = Launchable._launch, set[Launchable]()

    def launch_if_possible(kernel: Launchable, grid: Any, *bound: Any) -> Any:
        try:
            return launch(kernel, grid, *bound)
        except CompileError:
            compiled = kernel._record(grid, *bound).compile(target)  # An error for that GPU says more.
            if not has_inline_assembly(compiled.asm["llvm"]):
                raise
        if kernel not in told:
            told.add(kernel)
            print(
                f"{kernel.__name__} has inline assembly, so it is not run, and its outputs keep their values"
            )
        return compiled

    Launchable._launch = launch_if_possible  # type: ignore[method-assign, assignment]


def _scripts_at(path: Path) -> list[Path]:
    if not path.exists():
        raise HipsrError(f"{path} does not exist")
    return sorted(path.glob("[!_.]*.py")) if path.is_dir() else [path]


def _succeeds(script: Path, arguments: list[str]) -> bool:
    saved = sys.argv, sys.path.copy()
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with contextlib.chdir(os.curdir):  # The next script's path may be relative.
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
