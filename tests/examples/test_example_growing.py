"""The growing example is killed and resumed, and ends as a run that had room from the start."""

import signal
import subprocess
import sys

import growing
import pytest
from flax import nnx
from support.harness import assert_same_bits

import jzch

NAMES = ("user", "item")


def contents(model):
    return [jzch.items(model.embed.table(name)) for name in NAMES], model.bias[...]


@pytest.mark.heavy
def test_it_loses_no_id_to_growth_or_to_a_kill(tmp_path):
    command = [sys.executable, growing.__file__, f"--checkpoints={tmp_path / 'runs'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            next(line for line in child.stdout if "step 200/" in line)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    output = subprocess.check_output(command, text=True)
    assert "Resumed at step" in output
    assert "grew to" in output
    assert "Holds 671 of 671 users in a capacity of 1,024; 0 lost" in output

    data = growing.in_time_order(None)
    like = growing.Recommender(16, rngs=nnx.Rngs(1))
    path = tmp_path / "runs" / growing.run_name(data, 16)
    grown = jzch.checkpoint.restore(path, like, capacity="saved")
    roomy = growing.train(data, 20_000, tmp_path / "roomy", save_every=1_000)
    assert roomy.embed.table("item").capacity == 20_000
    assert_same_bits(contents(grown), contents(roomy))
    for name, (ids, _) in zip(NAMES, contents(grown)[0], strict=True):
        assert ids.tolist() == sorted(set(data[name]))


def test_a_file_is_put_in_time_order(tmp_path):
    path = tmp_path / "ratings.dat"
    path.write_text("1::007::9::1365029107\n2::8::3::1362062307\n1::8::10::1363000000\n")
    data = growing.in_time_order(path)
    assert [*zip(data.item, data.liked, strict=True)] == [("8", False), ("8", True), ("007", True)]
    path.write_text(path.read_text() + "3::9::5::\n")
    with pytest.raises(ValueError, match="both a rating and a time"):
        growing.in_time_order(path)
