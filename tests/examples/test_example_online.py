"""The online example shows what the manual says that it shows."""

import re
import subprocess
import sys

import online
import pytest


@pytest.mark.heavy
def test_a_replica_matches_the_trainer_never_compiles_and_rolls_back():
    output = subprocess.check_output([sys.executable, online.__file__, "--window=500"], text=True)
    lines = re.findall(r"^  (\D+?) +([\d,.]+)", output, re.MULTILINE)
    figures = {name: float(figure.replace(",", "")) for name, figure in lines}
    assert figures["fresh replica"] == pytest.approx(figures["trainer"], abs=0.001)
    assert figures["fresh replica"] > figures["stale replica"] + 0.01 > 0.6
    assert 0 < figures["median size"] < figures["size of that one"] / 5
    assert figures["median lag"] > 0
    assert figures["during a refresh"] > 0
    assert figures["between refreshes"] > 0
    assert figures["compilations"] == 0
    assert figures["largest difference"] == 0
