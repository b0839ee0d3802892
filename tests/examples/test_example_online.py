"""The online example shows what the manual says that it shows."""

import re
import subprocess
import sys

import online
import pytest


@pytest.mark.heavy
def test_a_fresh_int8_replica_matches_the_trainer_and_beats_a_stale_one():
    output = subprocess.check_output([sys.executable, online.__file__, "--window=500"], text=True)
    lines = re.findall(r"^  (\D+?) +([\d,.]+)", output, re.MULTILINE)
    figures = {name: float(figure.replace(",", "")) for name, figure in lines}
    assert figures["fresh replica"] == pytest.approx(figures["trainer"], abs=0.001)
    assert figures["fresh replica"] > figures["stale replica"] + 0.01 > 0.6
    assert 0 < figures["median size"] < figures["size of that one"] / 5
    assert figures["median lag"] > 0
