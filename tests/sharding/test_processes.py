"""Training that moves between real processes, and training that is killed."""

import signal

import numpy as np
import pytest
from support import children, trainer

pytestmark = pytest.mark.heavy

KILLS = 20


def stage(processes, devices, placement, steps, source=None, target=None, stock=False):
    args = (placement, steps, source, target, stock)
    return children.together(trainer.stage, *args, processes=processes, devices=devices)


@pytest.fixture(scope="module")
def one_device():
    (results,) = stage(1, 1, "row_wise", range(1, 19))
    assert all(stats.evicted > 0 for stats in results[10]["stats"].values())
    return results


def assert_same_training(processes, expected):
    for results in processes:
        assert results
        for step, found in results.items():
            wanted = expected[step]
            assert found["count"] == step
            assert found["stats"] == wanted["stats"]
            for name, (ids, vectors) in wanted["items"].items():
                np.testing.assert_array_equal(found["items"][name][0], ids)
                np.testing.assert_allclose(found["items"][name][1], vectors, rtol=0, atol=1e-5)
            for name in ("loss", "scale"):
                np.testing.assert_allclose(found[name], wanted[name], rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Two processes of two devices train table-row-wise, and save with a stock manager."""
    path = tmp_path_factory.mktemp("two") / "10"
    return path, stage(2, 2, "table_row_wise", range(1, 11), target=path, stock=True)


@pytest.fixture(scope="module")
def three(two, tmp_path_factory):
    """Three processes go on row-wise, and save with jzch.checkpoint."""
    path = tmp_path_factory.mktemp("three") / "saved"
    return path, stage(3, 1, "row_wise", range(11, 15), source=two[0], target=path)


def test_two_processes_train_as_one_device_does(two, one_device):
    assert_same_training(two[1], one_device)


def test_one_process_continues_what_two_saved(two, one_device):
    assert_same_training(stage(1, 4, "row_wise", range(11, 15), source=two[0]), one_device)


def test_three_processes_continue_row_wise_what_two_saved_table_row_wise(three, one_device):
    assert_same_training(three[1], one_device)


def test_two_processes_continue_table_row_wise_what_three_saved_row_wise(three, one_device):
    assert_same_training(stage(2, 2, "table_row_wise", range(15, 19), source=three[0]), one_device)


def test_three_processes_that_pool_every_feature_continue_what_two_saved(two, one_device):
    assert_same_training(stage(3, 1, "table_wise", range(11, 15), source=two[0]), one_device)


def run_and_kill(folder, stock, kind, count):
    """Kills a trainer at its `count`th report of this kind, and returns all its reports."""
    reports = []
    with children.start(trainer.until_killed, folder, stock, devices=4) as (process, pipe):
        while count:
            reports.append(report := children.receive(pipe))
            assert len(reports) < 1000, f"The trainer goes on without a report of a {kind}."
            count -= kind in report[:2]
            if count or kind in ("step", "idle"):  # It dies in the next step, or at this file.
                pipe.send("go on")
        process.kill()
        process.join(children.LIMIT)
        assert process.exitcode == -signal.SIGKILL
    return reports


def uncommitted(folder):
    """Files of array data, whose names are unique, from saves that were cut short."""
    return set(folder.glob("*.orbax-checkpoint-tmp*/**/d/*"))


def test_a_trainer_that_is_killed_at_random_moments_resumes_to_the_same_bits(tmp_path, rng):
    # A moment is a step, one with no save running, any change to a file, or a renaming.
    limits = {"step": 6, "idle": 1, "file": 24, "os.rename": 3}
    kinds = rng.permutation(np.resize(list(limits), KILLS)).tolist()
    moments = [(kind, rng.integers(1, limits[kind] + 1)) for kind in kinds]
    states, starts, unfinished = [], [], 0
    for kind, count in [*moments, ("step", 6)]:  # The last run checks the last kill.
        saved = [int(path.name) for path in tmp_path.iterdir() if path.name.isdecimal()]
        before = uncommitted(tmp_path)
        reports = run_and_kill(tmp_path, rng.random() < 0.5, kind, count)
        assert reports[0][:2] == ("restored", max(saved, default=0))
        starts.append(reports[0][1])
        states += [report[1:] for report in reports if report[0] != "file"]
        unfinished += bool(uncommitted(tmp_path) - before)

    last = max(step for step, _ in states)
    with children.start(trainer.uninterrupted, last, devices=4) as (_, pipe):
        digests, contents = children.receive(pipe)
    assert [step for step, digest in states if digest != digests[step]] == []
    assert len(set(digests)) == len(digests)
    assert all(stats.evicted > 0 for stats in contents["stats"].values())
    assert 3 <= unfinished < KILLS
    assert len(set(starts)) >= 5
