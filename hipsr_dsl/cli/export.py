"""`hipsr export`: runs scripts as each target would, and bundles each kernel that they launch."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from hipsr_dsl.bundles.exporting import Contents, Part, write_bundle
from hipsr_dsl.cli import scripts
from hipsr_dsl.cli.load import describe_bundle
from hipsr_dsl.core.targets import Target, find_target
from hipsr_dsl.errors import HipsrError
from hipsr_dsl.jit.autotune.search import has_model, ranked_by_model
from hipsr_dsl.jit.recording import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scripts.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="FILE", help="the bundle to write"
    )
    parser.add_argument(
        "--target",
        nargs="+",
        action="extend",
        help="such as x86-64-v3-windows aarch64-macos gfx942 (default: where the scripts ran)",
    )
    parser.add_argument("--exact", action="store_true", help="leave out the variants for unaligned arguments")
    parser.add_argument("--json", action="store_true", help="list the contents as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output.is_dir():
        raise HipsrError(f"cannot write {arguments.output}: it is a directory")
    parts = []
    for target in scripts.targets_in(arguments) or [None]:  # type: ignore[list-item]
        part, failed = scripts.observe(arguments, target, Exporter(target, general=not arguments.exact))
        if failed:
            raise HipsrError(f"{', '.join(failed)} failed, so no bundle was written")
        if part is None:
            raise HipsrError("no kernel was launched, so no bundle was written")
        parts.append(part)
    try:
        write_bundle(parts, arguments.output)
    except OSError as error:
        raise HipsrError(f"cannot write {arguments.output}: {error.strerror}") from None
    describe_bundle(arguments.output, arguments.json)
    return 0


class Exporter:
    def __init__(self, target: Target | None, general: bool) -> None:
        self._target, self._is_pretended = target.name if target else None, scripts.is_pretended(target)
        self._contents, self._seen = Contents(general), set[object]()
        self._problems: dict[object, HipsrError] = {}

    def see(self, launch: Launch) -> None:
        if getattr(launch.kernel, "_traced", None):
            self._see_traced()
            return
        compiled, here = launch.compile(self._target), launch.compile()
        if (compiled, here) not in self._seen:
            self._seen.add((compiled, here))
            self._contents.add(compiled, tuned_as=here)

    def _see_traced(self) -> None:
        """At the first launch of a call, export the whole function."""
        from hipsr_dsl.tracing.program import CURRENT_CALL

        if (call := CURRENT_CALL.get()) is None:
            return
        CURRENT_CALL.set(None)
        traced, args, kwargs = call
        if not traced._is_pure_for(args, kwargs):  # Compiling it would run it again.
            reason = "as it reads more than its arguments, NumPy and constants"
            self._problems[traced] = HipsrError(f"{traced._name}() cannot be exported, {reason}")
            return
        try:
            self._contents.add(traced.compile(*args, target=self._target, **kwargs))
            self._seen.add(traced)
        except HipsrError as problem:
            self._problems[traced] = problem

    def choose(self, candidates: Iterator[Launch]) -> int | None:
        """The CPU's times say nothing of a GPU's, so a GPU that is not here gets the model's choice."""
        if not self._is_pretended:
            return None
        if self._target and has_model(target := find_target(self._target)):
            return next(iter(ranked_by_model(candidates, target)), 0)
        for position, launch in enumerate(candidates):
            with contextlib.suppress(*scripts.DOES_NOT_FIT):
                launch.compile(self._target)
                return position
        return 0

    def result(self) -> Part | None:
        for problem in self._problems.values():
            print(f"hipsr: left out: {problem}", file=sys.stderr)
        return self._contents.encode() if self._seen else None
