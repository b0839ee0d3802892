"""The click example, and its reading of files in Criteo's format."""

import contextlib
import gzip
import io
import re
import runpy
import sys

import clicks
import criteo
import jax
import numpy as np
import pytest
from support import children

# Each of these is lost, or meets another, if it is read as a number.
AWKWARD = ["00001e10", "1e100000", "1e999999", "00000000", "", "ffffffffffffffff", "12345678"]


def rows(count=20):
    return [
        [str(n % 2), "", "-2", *[str(n)] * 11, AWKWARD[n % 7], *[f"{n:08x}"] * 24, ""]
        for n in range(count)
    ]


def text(table, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in table)


def edited(line, column, *cells):
    table = rows()
    table[line - 1][column : column + 1] = cells
    return text(table).encode()


def headed(header=criteo.COLUMNS, extra=("Id", "7")):
    """The rows under a header, with another column in front."""
    return [[extra[0], *header], *([extra[1], *row] for row in rows())]


TYPED = ["label:float", *(f"I{n}:float" for n in range(1, 14))]
TYPED += [f"C{n}:token" for n in range(1, 27)]
ORDER = np.random.default_rng(0).permutation(41)

FORMS = {
    "kaggle.csv": text(headed(["Label", *criteo.COLUMNS[1:]]), ",", "\r\n").encode(),
    "criteo.inter": text(headed(TYPED, ("index:float", "7"))).encode(),
    "shuffled.csv": text(np.array(headed())[:, ORDER], ",").swapcase().encode("utf-8-sig"),
    "indexed.csv": text(headed(extra=("", "7")), ",").encode(),
    "noted.csv": text([[*r[1:], r[0]] for r in headed(extra=("Note", '"a, b"'))], ",").encode(),
    "titled.csv": ("sep=;\nClicks in May;;\n\n" + text(headed(), ";")).encode(),
    "joined.csv": text([*headed()[:9], headed()[0], *headed()[9:]], ",").encode(),
    "plain.tsv": text(rows()).encode(),
    "packed.gz": gzip.compress(text(rows()).encode(), mtime=0),
    "windows.txt": text(rows(), end="\r\n").encode("utf-8-sig"),
    "header.csv": text([criteo.COLUMNS, *rows()], ",").encode(),
    "quoted.csv": text([[f'"{cell.upper()}"' for cell in row] for row in rows()], ";").encode(),
    "closed.tsv": text(rows(), end="\t\n").encode(),
    "closed.csv": (text([criteo.COLUMNS], ",") + text(rows(), ",", ",\r\n")).encode(),
    "spaced.tsv": text(rows(), end="\n\n").encode(),
    "floats.tsv": text(rows()).replace("\t-2\t", "\t-2.0\t").encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_is_read_exactly(name, tmp_path, monkeypatch):
    monkeypatch.setattr(criteo, "CHUNK", 8)
    (path := tmp_path / name).write_bytes(FORMS[name])
    batch = criteo.read(path)
    assert batch.clicked.tolist() == [0, 1] * 10
    np.testing.assert_array_equal(batch.counts, [[np.nan, -2, *[n] * 11] for n in range(20)])
    first = [0x1E10, 0x1E100000, 0x1E999999, 0, 0, 2**64 - 1, 0x12345678]
    assert batch.ids.to_numpy().tolist() == [[first[n % 7], *[n] * 24, 0] for n in range(20)]
    assert batch.ids.present.tolist() == [[n % 7 != 4, *[True] * 24, False] for n in range(20)]


FAULTS = {
    "line 12 has 39 cell": edited(12, 20),
    "line 1 has 41 cell": edited(1, 20, "a", "b"),
    "line 17 has 41 cell": edited(17, 20, "a", "b"),
    "line 5 has 39 cell": edited(5, 20).replace(b"\n", b"\t\n"),
    "line 6 has 41 cell": edited(6, 20, "a", "b").replace(b"\n", b"\t\n"),
    "line 3 has '2' for label": edited(3, 0, "2"),
    "line 4 has '1.382' for I5": edited(4, 5, "1.382"),
    "line 9 has '1.00e+10' for C1": edited(9, 14, "1.00E+10"),
    "line 1 has 3 cell": ("0\t1\t2\n" + text(rows())).encode(),
    "line 19 has 42 cells": edited(19, 20, "a", "b", "c"),
    "line 22 has 40 cell": text([*headed(), rows()[0]]).encode(),
    "line 23 has 'c25' for label": text([*headed(), [], headed()[0][::-1]]).encode(),
    "the header lacks label.": text(row[:1] + row[2:] for row in headed()).encode(),
    "the header lacks C25, C26.": text([criteo.COLUMNS[:-2], *rows()]).encode(),
    "the header repeats C3.": text(headed(extra=("c3", "7"))).encode(),
    "line 1 has 'f0' for label": text([[f"f{n}" for n in range(40)], *rows()]).encode(),
    "double any quotes": edited(7, 20, '"ab'),
    "is empty": b"\n",
    "not UTF-8": text(rows()).encode("utf-16"),
    "has no clicks": text([criteo.COLUMNS]).encode(),
    "each label": text(sorted(rows())).encode(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_file_is_refused_with_the_place_and_the_cause(message, tmp_path, monkeypatch):
    monkeypatch.setattr(criteo, "CHUNK", 8)
    (path := tmp_path / "clicks.tsv").write_bytes(FAULTS[message])
    with pytest.raises(criteo.DataError, match=re.escape(message)):
        criteo.Recorded(path)


def test_a_first_line_of_empty_cells_or_of_ids_like_headings_is_a_click(tmp_path):
    for first in [""] * 39, [""] * 13 + [f"c{n}" for n in range(1, 27)]:
        (path := tmp_path / "clicks.tsv").write_text(text([["1", *first], *rows(2)]))
        assert criteo.read(path).clicked.tolist() == [1, 0, 1]


@pytest.mark.parametrize("limit", [1, 2])
def test_a_limit_that_ends_above_the_clicks_is_refused(tmp_path, limit):
    (path := tmp_path / "clicks.tsv").write_text("Title\n" + text(headed()))
    with pytest.raises(criteo.DataError, match="has no clicks"):
        criteo.read(path, limit)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """A file like Criteo's, with skewed ids, empty cells, and clicks that only its ids predict."""
    rng, size = np.random.default_rng(0), 7200
    counts = rng.lognormal(np.linspace(0, 8, 13), 2, (size, 13)).astype(int) - 2
    cells, logits = [np.where(rng.random(counts.shape) < 0.2, "", counts.astype(str))], -1.3
    for vocabulary in np.geomspace(3, 100_000, 26).astype(int):
        ranks = rng.zipf(1.2, size) % vocabulary
        present = rng.random(size) >= rng.choice([0, 0.03, 0.4])
        ids = rng.integers(2**32, size=vocabulary)[ranks]
        cells.append(np.where(present, np.char.mod("%08x", ids), ""))
        effects = rng.normal(0, 0.5, vocabulary)[ranks] * present
        logits += effects - effects.mean()
    labels = np.where(logits > rng.logistic(size=size), "1", "0")
    path = tmp_path_factory.mktemp("log") / "clicks.tsv"
    path.write_text(text(np.column_stack([labels, *cells])))
    return path


def test_a_click_log_is_read_as_plain_splitting_reads_it(log):
    lines = [line.split("\t") for line in log.read_text().splitlines()]
    batch = criteo.read(log)
    assert batch.clicked.tolist() == [int(line[0]) for line in lines]
    counts = [[cell or "nan" for cell in line[1:14]] for line in lines]
    np.testing.assert_array_equal(batch.counts, np.array(counts, np.float32))
    written = np.where(batch.ids.present, np.char.mod("%08x", batch.ids.to_numpy()), "")
    assert written.tolist() == [line[14:] for line in lines]


def test_training_goes_round_the_file_and_never_reaches_its_last_tenth(tmp_path):
    (path := tmp_path / "clicks.tsv").write_text(text(rows(30)))
    data = criteo.Recorded(path, limit=20)
    seen = [int(n) for step in range(5) for n in data.batch(step, 8).counts[:, 2]]
    assert seen == [*range(18), *range(18), *range(4)]
    assert data.held_out(5).counts[:, 2].tolist() == [18, 19]
    assert data.name == criteo.Recorded(path, limit=20).name != criteo.Recorded(path).name


def test_synthetic_clicks_depend_on_the_step_alone_and_drift():
    data = criteo.Synthetic()
    early, soon, late = (data.batch(step, 500) for step in (0, 1, 2000))
    jax.tree.map(np.testing.assert_array_equal, late, criteo.Synthetic().batch(2000, 500))

    def known(batch):
        return np.isin(batch.ids.to_numpy()[batch.ids.present], early.ids.to_numpy()).mean()

    assert known(late) < 0.3 < 0.6 < known(soon) < 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--processes 2", "give all of"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process 2", "from 0 to 1, not 2"),
        ("--steps 0", "at least 1, not '0'"),
        ("--lines 5", "needs --data"),
    ],
)
def test_options_that_cannot_work_are_refused(args, message, capsys):
    with pytest.raises(SystemExit):
        clicks.parse_args(args.split())
    assert message in capsys.readouterr().err


def test_a_batch_that_the_devices_cannot_share_is_refused():
    if jax.device_count() < 2:  # A mark would start JAX's backend in the children that import this.
        pytest.skip("needs 2 devices")
    with pytest.raises(SystemExit, match=f"multiple of {jax.device_count()} devices"):
        clicks.main(["--batch-size", str(jax.device_count() + 1)])


def test_a_missing_file_ends_in_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [clicks.__file__, "--data", str(tmp_path / "absent.tsv")])
    with pytest.raises(SystemExit, match=r"error: Cannot read .*absent\.tsv"):
        runpy.run_path(clicks.__file__, run_name="__main__")


def run(pipe, address, processes, index, args):
    if processes > 1:
        args = [*args, "--coordinator", address, "--processes", processes, "--process", index]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        clicks.main(list(map(str, args)))
    jax.distributed.shutdown()
    return output.getvalue()


def report(output):
    """The tables' stats, the AUC and the log loss."""
    tables = re.findall(r"^C\d+((?: +\d+){6})$", output, re.MULTILINE)
    auc, log_loss = re.search(r"AUC (\S+), log loss (\S+)", output).groups()
    return np.array([line.split() for line in tables], int), float(auc), float(log_loss)


@pytest.mark.heavy
def test_a_run_begun_by_two_processes_and_resumed_by_one_ends_as_an_unbroken_run(tmp_path):
    def example(folder, processes, *args):
        args = ["--semi-sync", "--capacity", 500, "--checkpoints", tmp_path / folder, *args]
        return children.together(run, args, processes=processes, devices=1)

    (unbroken,) = example("unbroken", 1, "--steps", 80)
    first, second = example("moved", 2, "--steps", 40, "--placement", "table_wise")
    (resumed,) = example("moved", 1, "--steps", 80)
    assert "synthetic" in unbroken
    assert "table_wise on 2 device(s) of 2 process(es)" in first
    assert "loss" not in second
    assert "restored step 40/80" in resumed
    assert "step 20/80" not in resumed

    stats, auc, log_loss = report(unbroken)
    assert stats.shape == (26, 6)
    assert stats[:, 4].sum() > 0  # Evictions.
    held_out = criteo.Synthetic().held_out(80)  # Without ids, only its first count predicts clicks.
    count, clicked = held_out.counts[:, 0], held_out.clicked == 1
    gaps = count[clicked][:, None] - count[~clicked]
    assert auc > np.mean((gaps > 0) + (gaps == 0) / 2) + 0.05
    np.testing.assert_array_equal(report(resumed)[0], stats)
    assert report(resumed)[1:] == pytest.approx((auc, log_loss), abs=2e-3)


@pytest.mark.heavy
def test_the_plain_step_learns_from_a_click_log(log, tmp_path):
    args = ["--data", log, "--checkpoints", tmp_path]
    (output,) = children.together(run, args, processes=1, devices=1)
    assert report(output)[1] > 0.7
