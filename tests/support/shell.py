"""Runs `python -m jzch` in this process, and reads what it wrote."""

import contextlib
import io
import json

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import jzch
from jzch.__main__ import main


def run(*args):
    """Returns what a command that succeeds prints."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([*map(str, args)])
    return out.getvalue()


def refusal(*args, status=1):
    """Returns the one line that a command that fails prints."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stopped,
    ):
        main([*map(str, args)])
    assert (stopped.value.code, out.getvalue()) == (status, "")
    line = err.getvalue().removesuffix("\n")
    assert line.isprintable()
    assert "Traceback" not in line
    return line


def described(*args):
    return json.loads(run("describe", "--json", *args))


def sizes(*args):
    return {table["name"]: table["size"] for table in described(*args)["tables"]}


def exported(path, name, out, *options):
    """Exports a table, and returns its vectors by id, as Polars reads them."""
    run("export", path, name, out, "--overwrite", *options)
    frame = pl.read_parquet(out)
    assert frame["id"].is_unique().all()
    return dict(zip(frame["id"], frame["vector"].to_list(), strict=True))


def as_dict(ids, vectors):
    return dict(zip(ids.tolist(), np.asarray(vectors, np.float32).tolist(), strict=True))


def assert_as_to_arrow(out, table, **options):
    """The file has the columns, the types and the metadata that `to_arrow` gives."""
    ours, theirs = pq.read_table(out), jzch.interop.to_arrow(table, **options).read_all()
    assert ours.schema.metadata == theirs.schema.metadata
    assert ours.sort_by("id").equals(theirs.sort_by("id"))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
