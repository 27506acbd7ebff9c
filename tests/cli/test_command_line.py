import json
import os
import re
import shutil
import sys

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A cache in which `shift` was compiled five times, each for one reason, and `other` once."""

    @hipsr.kernel
    def helper(x):
        return x + amount

    @hipsr.kernel
    def shift(x, y, N: tl.constexpr):
        tl.store(y + tl.arange(0, N), helper(tl.load(x + tl.arange(0, N))))

    @hipsr.kernel
    def other(x):
        tl.store(x, 1)

    directory, x, y, amount = tmp_path_factory.mktemp("history"), np.zeros(8), np.zeros(8), 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HIPSR_CACHE_DIR", str(directory))
        compiled = [shift.compile(x, y, 4), shift.compile(x, y, 8)]
        amount = 2
        compiled.append(shift.compile(x, y, 8))

        @hipsr.kernel
        def helper(x):  # noqa: F811
            return x - amount

        compiled += [shift.compile(x, y, 8), shift.compile(x, y, 8, target="gfx942"), other.compile(x)]
    return directory, [each.id for each in compiled]


@pytest.fixture
def ids(history, cache_directory):
    shutil.copytree(history[0], cache_directory)
    return history[1]


@pytest.fixture
def cache(command):
    return lambda *arguments, **options: json.loads(command("cache", *arguments, "--json", **options))


def listed(cache, *filters):
    return {entry["id"] for entry in cache("list", *filters)}


def test_list_filters_by_name_and_target(cache, ids):
    assert listed(cache) == set(ids)
    assert listed(cache, "--name", "other") == {ids[5]}
    assert listed(cache, "--name", "sh*", "--target", "gfx*") == {ids[4]}
    assert listed(cache, "--name", "none") == set()


def test_an_absent_cache_is_empty_and_whole(cache, command, cache_directory):
    assert cache("list") == cache("why") == [] and command("cache", "why") == ""
    assert cache("verify") == {"checked": 0, "damaged": []}


def test_show_takes_the_start_of_an_id(cache, command, ids):
    shown = cache("show", ids[4][:6])
    assert (shown["ins"], shown["outs"], shown["signature"]["N"]) == (["x"], ["y"], "8")
    assert re.search(r"outs +y\n(.*\n)+ +vgprs: \d", command("cache", "show", ids[4][:6]))
    assert "no entry" in command("cache", "show", "xyz", status=1)
    assert "give more of it" in command("cache", "show", "", status=1)


def test_show_takes_a_name_for_its_newest_entry(cache, command, ids):
    assert (
        cache("show", "shift")["id"] == ids[4] and cache("show", "shift", "--target", "cpu")["id"] == ids[3]
    )
    assert "has the name or ID 'Shift'" in command("cache", "show", "Shift", status=1)
    assert "for cpu, gfx942, and not for sm_90" in command(
        "cache", "show", "shift", "--target", "sm_90", status=1
    )


@pytest.mark.parametrize("action", ["show", "why"])
def test_a_kernel_s_name_is_not_taken_for_the_start_of_an_id(command, cache_directory, action):
    @hipsr.kernel
    def add(x):
        tl.store(x, 1)

    add.compile(np.zeros(1))
    (cache_directory / f"{'add':0<32}.kernel").touch()
    assert "add is compiled for cpu, and not" in command("cache", action, "add", "--target", "gfx*", status=1)


@pytest.mark.parametrize(
    ("stage", "mark"), [("hipsr", "hipsr.compute"), ("llvm", "define"), ("isa", "s_endpgm")]
)
def test_a_stage_is_plain_text_in_a_pipe(cache, command, ids, stage, mark):
    text = command("cache", "show", ids[4], "--stage", stage)
    assert mark in text and text.strip() == cache("show", ids[4], "--stage", stage)["text"].strip()


def test_why_names_the_one_thing_that_changed(cache, command, ids):
    reasons = [[change["what"] for change in entry["changes"]] for entry in cache("why", "shift")]
    assert reasons == [[], ["argument N"], ["closure value amount in helper"], ["helper helper"], ["target"]]
    assert re.search(f"{ids[0][:8]} +argument N: 4 -> 8", command("cache", "why", ids[1][:8]))
    assert "name or ID 'nothing'" in command("cache", "why", "nothing", status=1)


def test_diff_compares_a_stage(cache, command, ids):
    text = command("cache", "diff", ids[2], ids[3])
    assert re.search(r"^# helper helper changed\n(.*\n)+-.*addf.*\n\+.*subf", text)
    assert cache("diff", ids[0], ids[0], "--stage", "llvm")["diff"] == ""


def test_verify_finds_and_removes_damage(cache, command, ids, cache_directory):
    (cache_directory / f"{ids[0]}.kernel").write_bytes(b"")
    assert [each["id"] for each in cache("verify", status=1)["damaged"]] == ids[:1]
    assert listed(cache) == set(ids[1:])
    assert "is damaged" in command("cache", "show", ids[0], status=1)
    assert cache("verify", "--repair")["damaged"][0]["removed"]
    assert cache("verify")["damaged"] == []


def test_prune_goes_by_age_and_by_size(cache, command, ids, cache_directory):
    paths = [cache_directory / f"{id}.kernel" for id in ids]
    for days, path in enumerate(paths):
        os.utime(path, (0, path.stat().st_mtime - days * 86400))
    assert len(cache("prune", "--max-size", "0", "--dry-run")["removed"]) == 6
    cache("prune", "--older-than", "3.5d")
    assert listed(cache) == set(ids[:4])
    cache("prune", "--max-size", sum(path.stat().st_size for path in paths[:2]))
    assert listed(cache) == set(ids[:2])
    assert "such as 30d" in command("cache", "prune", "--older-than", "30", status=1)
    assert "such as 500M" in command("cache", "prune", "--max-size", "lots", status=1)


def test_clear_removes_nothing_but_entries(cache, command, ids, cache_directory):
    (cache_directory / "notes.kernel").write_text("mine")
    assert command("cache", "clear", "--target", "gfx942").startswith("Removed 1 kernel and 0 other files")
    assert listed(cache) == set(ids) - {ids[4]}
    cache("clear")
    assert listed(cache) == set() and (cache_directory / "notes.kernel").exists()


@pytest.mark.parametrize("width", [30, 60])
def test_tables_fit_a_narrow_terminal_and_keep_ids_whole(command, ids, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    for action in ("list", "why"):
        assert "\x1b" not in (piped := command("cache", action)) and len(piped.splitlines()) == 7
        with monkeypatch.context() as terminal:
            terminal.setattr(sys.stdout, "isatty", lambda: True)
            text = re.sub(r"\x1b\[[\d;]*m", "", command("cache", action))
        assert max(map(len, text.splitlines())) <= width and all(id[:8] in text for id in ids)


def test_doctor_reports_and_leaves_the_cache_alone(command, cache, ids, cache_directory):
    report = json.loads(command("doctor", "--json"))
    assert (report["problem"], report["cache"]["kernels"], listed(cache)) == (None, 6, set(ids))
    assert report["hip"]["devices"] or report["hip"]["problem"]
    assert str(cache_directory) in command("doctor")


def test_doctor_fails_when_no_kernel_can_run(command, monkeypatch):
    monkeypatch.setenv("HIPSR_TARGET", "gfx1")
    assert "unknown target 'gfx1'" in command("doctor", status=1)
