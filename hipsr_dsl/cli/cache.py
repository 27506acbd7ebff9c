"""`hipsr cache`: looks into the cache, and tidies it."""

from __future__ import annotations

import argparse
import datetime
import difflib
import fnmatch
import math
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from hipsr_dsl import settings
from hipsr_dsl.cache import container, entries
from hipsr_dsl.cache.entries import SHORT_ID, Entry
from hipsr_dsl.cache.store import KERNEL, Store, StoredFile
from hipsr_dsl.cli.terminal import age_text, counted, print_code, print_json, print_table, size_text
from hipsr_dsl.cli.text import print_message
from hipsr_dsl.core.signature import Options
from hipsr_dsl.core.targets import find_target
from hipsr_dsl.errors import HipsrError
from hipsr_dsl.host import process
from hipsr_dsl.jit.compilation import assembly_of, options_in, stages_of, toolchain_key

Arguments = argparse.Namespace
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, action: Callable[[Store, Arguments], int | None]) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        subparser.add_argument("--json", action="store_true", help="print JSON")
        subparser.set_defaults(action=action)
        return subparser

    listing, show, why, diff = add("list", _list), add("show", _show), add("why", _why), add("diff", _diff)
    verify, prune, clear = add("verify", _verify), add("prune", _prune), add("clear", _clear)
    for each in (listing, clear):
        each.add_argument("--name", help="only kernels of this name; * and ? are wildcards")
    for each in (listing, clear, why, show):
        each.add_argument("--target", help="only this target; * and ? are wildcards")
    show.add_argument(
        "name", metavar="NAME_OR_ID", help="a kernel's name, for its newest entry, or the start of an ID"
    )
    show.add_argument("--stage", help="print hipsr, llvm, isa, or the IR after the pass of this name")
    why.add_argument("name", metavar="NAME_OR_ID", nargs="?", help="by default, every kernel")
    diff.add_argument("ids", metavar="ID", nargs=2)
    diff.add_argument("--stage", default="hipsr", help="the text to compare (default: hipsr)")
    verify.add_argument("--repair", action="store_true", help="remove what is damaged")
    prune.add_argument("--older-than", metavar="AGE", help="since the last use, such as 30d, 12h or 45m")
    prune.add_argument("--max-size", metavar="SIZE", help="such as 500M (default: HIPSR_CACHE_SIZE)")
    prune.add_argument("--dry-run", action="store_true", help="only say what would go")


def prepare(argv: list[str]) -> list[str]:
    return argv if argv[1:] else [*argv, "--help"]


def run(arguments: Arguments) -> int:
    store = Store()
    if store.directory.exists() and not store.directory.is_dir():
        raise HipsrError(f"the cache, {store.directory}, is not a directory")
    return arguments.action(store, arguments) or 0


def _list(store: Store, arguments: Arguments) -> None:
    """list the compiled kernels"""
    chosen = _matching(store, arguments.name, arguments.target)
    if arguments.json:
        return print_json([_summary(entry) for entry in chosen])
    if not chosen:
        kind = "such " if arguments.name or arguments.target else ""
        return print_message(f"There are no {kind}kernels in {store.directory}")
    rows = [
        [
            *(entry.id[:SHORT_ID], entry.artifact.name, entry.artifact.target, size_text(entry.file.size)),
            *(age_text(time.time() - entry.file.last_used), _variant_text(entry)),
        ]
        for entry in chosen
    ]
    headings = ["ID", "name", "target", "size", "last used", "variant"]
    return print_table(rows, headings, optional=["size", "last used", "variant"])


def _show(store: Store, arguments: Arguments) -> None:
    """show an entry's signature and resources, or one stage's text"""
    named = _matching(store, arguments.name, arguments.target)
    newest = max(named, key=lambda entry: entry.created) if named else _by_id(store, arguments)
    program = [each for each in named if "function" in each.key and _program_of(each) == _program_of(newest)]
    chosen = [*{each.artifact.name: each for each in program}.values()] or [newest]
    if arguments.json and program:
        return print_json([_details(each, arguments.stage) for each in chosen])
    for entry in chosen:
        _show_entry(entry, arguments)
    return None


def _by_id(store: Store, arguments: Arguments) -> Entry:
    """For a word that names no kernel of the target."""
    word = arguments.name
    if targets := dict.fromkeys(entry.artifact.target for entry in _matching(store, word, None)):
        raise HipsrError(f"{word} is compiled for {', '.join(targets)}, and not for {arguments.target}")
    if any(file.kind == KERNEL and file.id.startswith(word.lower()) for file in store.files()):
        return entries.find(store, word)
    raise HipsrError(
        f"no entry in {store.directory} has the name or ID {word!r}; `hipsr cache list` shows them"
    )


def _program_of(entry: Entry) -> list[str | None]:
    return [entry.key.get(part) for part in ("function", "traced for", "kernels", "target")]


def _details(entry: Entry, stage: str | None) -> dict[str, Any]:
    text = {"stage": stage, "text": _stage_text(entry, stage)} if stage else {}
    return _summary(entry) | {"key": entry.key} | text


def _show_entry(entry: Entry, arguments: Arguments) -> None:
    stage = arguments.stage
    if arguments.json:
        return print_json(_details(entry, stage))
    if stage:
        return print_code(_stage_text(entry, stage), stage, entry.artifact.target)
    summary = _summary(entry)
    rows: list[tuple[str, object]] = [(name, summary[name]) for name in ("name", "id", "target", "origin")]
    rows.append(("compiled", f"{summary['created']}, in {entry.compile_seconds:.2f} s"))
    rows += [(name, ", ".join(summary[name]) or "none") for name in ("ins", "outs")]
    outside = entry.ingredients("global ") | entry.ingredients("closure value ")
    read = {name: text for name, text in outside.items() if not text.startswith("hipsr_dsl")}
    read |= {f"call {name}": text for name, text in entry.ingredients("call ").items()}
    tables = {"signature": entry.arguments, "reads": read, "options": entry.ingredients("option ")}
    for heading, table in (*tables.items(), ("resources", entry.artifact.resources)):
        if table:
            rows.append((heading, "\n".join(f"{name}: {value}" for name, value in table.items())))
    return print_table(rows)


def _why(store: Store, arguments: Arguments) -> None:
    """say what changed between a kernel's compilations"""
    everything = _matching(store, None, None)
    chosen = [entry for entry in everything if _matches(entry, arguments.name, arguments.target)]
    if arguments.name and not chosen:
        chosen = [_by_id(store, arguments)]
    reports, rows = [], []
    for entry in chosen:
        nearest = entries.nearest_earlier(entry.key, entry.created, everything)
        changes = entries.changes(nearest.key, entry.key) if nearest else []
        listed = [change._asdict() for change in changes]
        reports.append(_identity(entry) | {"against": nearest and nearest.id, "changes": listed})
        against = nearest.id[:SHORT_ID] if nearest else ""
        reason = "\n".join(map(str, changes)) or "first compilation"
        rows.append([entry.id[:SHORT_ID], entry.artifact.name, entry.artifact.target, against, reason])
    if arguments.json:
        return print_json(reports)
    if not rows:
        return print_message(f"There are no such kernels in {store.directory}")
    return print_table(rows, ["ID", "name", "target", "against", "why"], optional=["target", "against"])


def _diff(store: Store, arguments: Arguments) -> None:
    """compare two entries at one stage"""
    pair, stage = [entries.find(store, id) for id in arguments.ids], arguments.stage
    changes = entries.changes(pair[0].key, pair[1].key)
    before, after = (_stage_text(entry, stage).splitlines() for entry in pair)
    first, second = (f"{entry.id[:SHORT_ID]} {entry.artifact.name} {stage}" for entry in pair)
    text = "\n".join(difflib.unified_diff(before, after, first, second, lineterm=""))
    if arguments.json:
        listed = [change._asdict() for change in changes]
        return print_json(
            {"ids": [each.id for each in pair], "changes": listed, "stage": stage, "diff": text}
        )
    lines = [f"# {change}" for change in changes]
    return print_code("\n".join([*lines, text or f"# The {stage} stages are the same."]), "diff")


def _verify(store: Store, arguments: Arguments) -> int:
    """check every file's checksum; exit 1 if any is damaged"""
    files, damaged, held = [file for file in store.files() if not file.is_partial], {}, []
    for file in files:
        try:
            store.read(file.kind, file.id)
        except container.Unreadable as error:
            damaged[file] = str(error)
        except FileNotFoundError:
            pass  # Another process has evicted it.
        except OSError as error:
            if process.is_held_open(error):
                held.append(file)
            else:
                damaged[file] = f"cannot be read: {error.strerror}"
    for file in held:
        print_message(f"{file.path} was not checked: access is denied, as when another process holds it")
    checked = len(files) - len(held)
    removed = [file for file in damaged if arguments.repair and container.remove(file.path)]
    if arguments.json:
        listed = [
            {"id": file.id, "path": str(file.path), "problem": problem, "removed": file in removed}
            for file, problem in damaged.items()
        ]
        print_json({"checked": checked, "damaged": listed})
    else:
        for file, problem in damaged.items():
            print_message(f"{file.path} {problem}{' (removed)' * (file in removed)}", sys.stdout)
        print(f"Checked {counted(checked, 'file')}: {len(damaged) or 'none'} damaged.")
    return int(len(damaged) > len(removed))


def _prune(store: Store, arguments: Arguments) -> None:
    """remove what is old, then the least recently used until the rest fits a size"""
    size = arguments.max_size
    max_bytes = settings.cache_size_limit() if size is None else settings.parse_size(size, "--max-size")
    max_age = math.inf if arguments.older_than is None else _parse_age(arguments.older_than)
    _remove(store.surplus(max_bytes, max_age), arguments, arguments.dry_run)


def _clear(store: Store, arguments: Arguments) -> None:
    """remove everything, or the kernels that match"""
    if arguments.name is None and arguments.target is None:
        return _remove(store.files(), arguments)
    return _remove([entry.file for entry in _matching(store, arguments.name, arguments.target)], arguments)


def _remove(files: list[StoredFile], arguments: Arguments, dry_run: bool = False) -> None:
    removed = [file for file in files if dry_run or container.remove(file.path)]
    size, kernels = sum(file.size for file in removed), sum(file.kind == KERNEL for file in removed)
    if arguments.json:
        listed = [{"id": file.id, "kind": file.kind, "bytes": file.size} for file in removed]
        print_json({"removed": listed, "bytes": size, "dry_run": dry_run})
    else:
        what = f"{counted(kernels, 'kernel')} and {counted(len(removed) - kernels, 'other file')}"
        print(f"{'Would remove' if dry_run else 'Removed'} {what}, {size_text(size)}.")
    if stuck := [file for file in {*files} - {*removed} if file.path.exists()]:
        raise HipsrError(f"{counted(len(stuck), 'file')} could not be removed from {stuck[0].path.parent}")


def _parse_age(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower())):
        raise HipsrError(f"--older-than must be a number and one of s, m, h, d, w, such as 30d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _matching(store: Store, name: str | None, target: str | None) -> list[Entry]:
    chosen = (entry for entry in entries.entries(store) if _matches(entry, name, target))
    return sorted(chosen, key=lambda entry: (entry.artifact.name, entry.created))


def _matches(entry: Entry, name: str | None, target: str | None) -> bool:
    """A kernel of a traced function also goes by that one's name."""
    pairs = (
        ([entry.artifact.name, entry.key.get("function", entry.artifact.name)], name),
        ([entry.artifact.target], target),
    )
    return all(
        pattern is None or any(fnmatch.fnmatchcase(text, pattern) for text in texts)
        for texts, pattern in pairs
    )


def _identity(entry: Entry) -> dict[str, Any]:
    return {"id": entry.id, "name": entry.artifact.name, "target": entry.artifact.target}


def _summary(entry: Entry) -> dict[str, Any]:
    def moment(seconds: float) -> str:
        return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")

    declared = [parameter for parameter in entry.artifact.parameters if parameter.name in entry.arguments]
    return _identity(entry) | {
        "origin": entry.origin,
        "created": moment(entry.created),
        "last_used": moment(entry.file.last_used),
        "bytes": entry.file.size,
        "signature": entry.arguments,
        "ins": [parameter.name for parameter in declared if parameter.role == "in"],
        "outs": [parameter.name for parameter in declared if parameter.role != "in"],
        "resources": entry.artifact.resources,
    }


def _variant_text(entry: Entry) -> str:
    dtypes = dict.fromkeys(each.dtype for each in entry.artifact.parameters if each.is_tensor)
    return " ".join([*dtypes, *(f"{name}={text}" for name, text in entry.constants.items())])


def _stage_text(entry: Entry, stage: str) -> str:
    if stage in entry.artifact.stages:
        return entry.artifact.stages[stage]
    target = find_target(entry.artifact.target)
    if entry.key["target"] != toolchain_key(target, Options())["target"]:
        raise HipsrError(
            f"{entry.id[:SHORT_ID]} is for another CPU, so only that machine can show its {stage}"
        )
    if stage == "isa":
        return assembly_of(entry.artifact, target)
    if stage not in (stages := stages_of(entry.artifact, target, options_in(entry.key))):
        raise HipsrError(f"there is no stage {stage!r}; the stages of this kernel are {', '.join(stages)}")
    return stages[stage]
