"""What the commands do to a terminal, and to the file that `export` writes."""

import io
import os
import re
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from support import ROOT
from support.shell import exported, refusal, run, sizes

import jzch

FROZEN = ROOT / "tests/data/served_1/frozen.safetensors"


def frozen(key):
    return jzch.serving.freeze(jzch.insert(jzch.Table.create(100, 2), jzch.ids([key]), [[1, 2]]))


def after_a_batch(monkeypatch, action):
    write = pq.ParquetWriter.write_batch
    monkeypatch.setattr(pq.ParquetWriter, "write_batch", lambda *args: (write(*args), action()))


def test_a_file_is_replaced_only_when_asked(tmp_path):
    (out := tmp_path / "out.parquet").write_text("mine")
    assert "pass --overwrite" in refusal("export", FROZEN, "int8", out)
    assert out.read_text() == "mine"
    assert run("export", FROZEN, "int8", out, "--overwrite") == f"Wrote 3 ids of int8 to {out}\n"
    assert len(pl.read_parquet(out)) == 3


def test_a_file_that_appears_during_the_export_is_kept(tmp_path, monkeypatch):
    out = tmp_path / "out.parquet"
    after_a_batch(monkeypatch, lambda: out.write_text("mine"))
    assert "pass --overwrite" in refusal("export", FROZEN, "int8", out)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_only_a_regular_file_other_than_the_source_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jzch.serving.save("model", {"t": frozen(7)})
    os.mkfifo("pipe")
    for out, words in [
        ("./model", "is being exported"),
        (".", "not a regular file"),
        ("pipe", "not a regular file"),
        ("new/out.parquet", "no folder"),
    ]:
        assert words in refusal("export", "model", "t", out, "--overwrite")
    assert sorted(os.listdir()) == ["model", "pipe"]


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [(KeyboardInterrupt(), 130, "Interrupted."), (OSError("No space"), 1, "error: No space")],
)
def test_an_export_that_stops_leaves_the_old_file(tmp_path, monkeypatch, error, status, line):
    def stop():
        raise error

    (out := tmp_path / "out.parquet").write_text("mine")
    after_a_batch(monkeypatch, stop)
    assert refusal("export", FROZEN, "int8", out, "--overwrite", status=status) == line
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_ctrl_c_in_a_place_where_python_ignores_errors_still_stops_it(tmp_path, monkeypatch):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    after_a_batch(monkeypatch, lambda: Garbage() is None)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert refusal("export", FROZEN, "int8", tmp_path / "out", status=130) == "Interrupted."
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not [*tmp_path.iterdir()]


def test_the_progress_bar_is_drawn_only_on_a_terminal(tmp_path, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    for is_terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", stream := Stream())
        run("export", FROZEN, "int8", tmp_path / "out.parquet", "--overwrite")
        assert ("%|" in stream.getvalue()) == bool(stream.getvalue()) == is_terminal


def test_control_characters_in_a_name_never_reach_the_terminal(tmp_path):
    name, shown = "a\x1b[2J\n\x9b\u202e{0}%s", r"a\x1b[2J\n\x9b\u202e{0}%s"
    path, out = tmp_path / "model", tmp_path / "out.parquet"
    jzch.serving.save(path, {name: frozen(7), "b": frozen(8)})
    assert run("describe", path).splitlines()[2].startswith(f"{shown}  ")
    assert run("describe", path, "--json").replace("\n", "").isprintable()
    assert sizes(path) == {name: 1, "b": 1}
    assert f"no table 'c'. It has '{shown}', 'b'." in refusal("export", path, "c", out)
    assert shown in run("export", path, name, out)
    assert exported(path, shown, out) == {7: [1, 2]}


def test_two_tables_of_one_name_are_both_listed_and_neither_is_exported(tmp_path):
    jzch.serving.save(path := tmp_path / "model", {"a.b": frozen(7), "a": {"b": frozen(8)}})
    assert run("describe", path).count("a.b") == 2
    assert "2 tables called 'a.b'" in refusal("export", path, "a.b", tmp_path / "out.parquet")


@pytest.mark.parametrize("package", ["pyarrow", "tqdm"])
def test_only_export_needs_the_extra(tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert len(sizes(FROZEN)) == 5
    assert "pip install 'jzch[arrow]'" in refusal("export", FROZEN, "int8", tmp_path / "out")


@pytest.mark.parametrize("kind", ["frozen", "checkpoint"])
def test_an_export_holds_only_a_few_blocks(tmp_path, monkeypatch, kind):
    count, path = 2**14, tmp_path / "model"
    table = jzch.Table.create(count, 256, segments=64)
    table = jzch.insert(table, jzch.ids(np.arange(count)), np.ones((count, 256), np.float32))
    monkeypatch.setattr("jzch.checkpoint._stored.BLOCK_BYTES", 2**18)
    if kind == "frozen":
        jzch.serving.save(path, {"t": jzch.serving.freeze(table)})
    else:
        jzch.checkpoint.save(path, {"t": table})
    monkeypatch.setattr("jzch._ops._stream.BLOCK_BYTES", 2**18)
    run("export", path, "t", tmp_path / "first.parquet")  # This imports what the next one needs.
    tracemalloc.start()
    try:
        run("export", path, "t", tmp_path / "out.parquet")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < count * 256 * 4 / 4
    assert len(pl.read_parquet(tmp_path / "out.parquet")) == count


def test_the_manual_shows_what_its_commands_do(tmp_path, monkeypatch):
    page = (ROOT / "docs/shell.md").read_text()
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE))
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], {})
    listing, _ = (run(*line.split()) for line in re.findall(r"^python -m jzch (.*)", page, re.M))
    assert listing == blocks["text"]
    assert len(pl.read_parquet("users.parquet")) == 2_500


@pytest.mark.slow
def test_the_command_runs_in_a_process_of_its_own(tmp_path):
    def command(*args):
        line = [sys.executable, "-m", "jzch", "export", *args, "out.parquet", "--id-dtype", "int64"]
        done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)
        return done.returncode, done.stdout, done.stderr

    path = ROOT / "tests/data/format_1"
    status, printed, errors = command(path, "nothing")
    assert (status, printed, len(errors.splitlines())) == (1, "", 1)
    assert command(path, "0.both.user") == (0, "Wrote 12 ids of 0.both.user to out.parquet\n", "")
    assert {0, -1} < {*pl.read_parquet(tmp_path / "out.parquet")["id"]}
