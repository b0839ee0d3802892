"""A folder keeps earlier versions, and a replica goes to any of them."""

import json
import shutil
from unittest import mock

import pytest
import xxhash
from support.served import Twins, assert_same_table, assign, filled, opened, version

import jzch
from jzch.serving import Publisher, Replica, _tensors
from jzch.serving._versions import Versions


def published(folder, last, first=1, **options):
    """Publishes each number as the version of that number, with a full snapshot in every three."""
    with Publisher(folder, whole_every=3, **options) as publisher:
        for number in range(first, last + 1):
            assert publisher.publish(number).version == number
    return Replica(folder)


def files(folder):
    return sorted(int(path.stem[8:]) for path in folder.glob("version-*"))


def assert_keeps(folder, numbers):
    replica = Replica(folder)
    assert files(folder) == [*numbers]
    for number in [*numbers][::-1]:
        assert replica.refresh(number) == replica.params == number


def test_a_passing_read_error_at_a_restart_deletes_no_version(tmp_path):
    published(tmp_path, 4, keep=5)
    with (
        mock.patch.object(Versions, "latest", side_effect=OSError("Stale file handle")),
        pytest.raises(OSError, match="Stale"),
    ):
        Publisher(tmp_path, keep=5)
    published(tmp_path, 5, first=5, keep=5)
    assert_keeps(tmp_path, range(1, 6))


def test_a_damaged_chain_displaces_no_sound_one(tmp_path):
    with Publisher(tmp_path, whole_every=2) as publisher:
        for number in range(1, 5):
            publisher.publish(number)
        version(tmp_path, 3).write_bytes(b"cut")
        publisher.publish(5)
    assert_keeps(tmp_path, [1, 2, 5])


def test_a_pinned_replica_needs_no_folder(tmp_path):
    replica = published(tmp_path / "versions", 2)
    replica.refresh(1)
    shutil.rmtree(tmp_path / "versions")
    assert replica.refresh(1) == replica.params == 1


def test_a_replica_goes_back_and_forward_within_chains_and_between_them(rng, tmp_path):
    (table, keys, _), tables = filled(rng), {}
    publisher, replica = Publisher(tmp_path, whole_every=3), Twins(tmp_path)
    for n in range(1, 7):
        table = assign(jzch.remove(table, jzch.ids([keys[n]])), keys[10 : 10 + n], n)
        tables[publisher.publish(table).version] = table
    for number in 5, 4, 6, 2, 3, 1, None, 2, 5:
        assert replica.refresh(number) == (number or 6)
        assert_same_table(replica.params, tables[number or 6], keys)


@pytest.mark.parametrize(("keep", "first"), [(1, 10), (2, 7), (3, 4), (9, 1)])
def test_the_folder_keeps_that_many_full_snapshots(keep, first, tmp_path):
    published(tmp_path, 11, keep=keep)
    assert_keeps(tmp_path, range(first, 12))


def test_a_version_that_is_not_there_is_an_error_that_lists_the_others(tmp_path):
    with pytest.raises(ValueError, match=r"Version 1 is not in .* yet\. It has no versions"):
        Replica(tmp_path).refresh(1)
    (replica := published(tmp_path, 8)).refresh(5)
    with pytest.raises(ValueError, match=r"Version 3 is not kept .* versions 4 to 8\."):
        replica.refresh(3)
    version(tmp_path, 5).unlink()
    with pytest.raises(ValueError, match=r"Version 6 is not kept .* versions 4, 7 to 8\."):
        replica.refresh(6)
    with pytest.raises(ValueError, match=r"Version 9 is not in .* yet"):
        replica.refresh(9)
    for bad in "4", 4.5, True, 0, -1:
        with pytest.raises((TypeError, ValueError), match="version must be"):
            replica.refresh(bad)
    with pytest.raises(ValueError, match="keep must be"):
        Publisher(tmp_path, keep=0)
    assert replica.version == replica.params == 5


def test_a_pinned_replica_stays_after_its_version_has_gone(tmp_path):
    (replica := published(tmp_path, 3)).refresh(2)
    published(tmp_path, 9, 4)
    assert replica.refresh(2) == replica.params == 2 < min(files(tmp_path))
    assert replica.refresh() == replica.params == 9


def test_a_restarted_publisher_keeps_the_versions_of_the_last(tmp_path):
    published(tmp_path, 5)
    Publisher(tmp_path, keep=1).close()
    assert_keeps(tmp_path, range(1, 6))
    published(tmp_path, 7, 6, keep=3)
    assert_keeps(tmp_path, range(1, 8))
    published(tmp_path, 8, 8)
    assert_keeps(tmp_path, range(6, 9))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("step", "kept"), [("commit", [4, 5, 6, 8]), ("keep_only", [7, 8])])
def test_a_publisher_that_is_stopped_midway_leaves_no_file_for_good(step, kept, restart, tmp_path):
    published(tmp_path, 3)
    publisher = Publisher(tmp_path, whole_every=3)
    for number in 4, 5, 6:
        publisher.publish(number)
    with mock.patch.object(Versions, step, side_effect=SystemExit), pytest.raises(SystemExit):
        publisher.publish(7)
    with pytest.raises(ValueError, match="It has versions"):  # A file alone is not a version.
        Replica(tmp_path).refresh(7 if step == "commit" else 3)
    if restart:
        publisher.close()
        publisher = Publisher(tmp_path)
    publisher.publish(8)
    assert_keeps(tmp_path, kept)


def test_a_chain_that_lost_its_snapshot_does_not_displace_a_sound_one(tmp_path):
    published(tmp_path, 5)
    version(tmp_path, 4).unlink()
    published(tmp_path, 6, 6)
    assert_keeps(tmp_path, [1, 2, 3, 6])


@pytest.mark.parametrize("number", [2, 4])
def test_an_older_file_of_the_same_stream_and_number_is_refused(number, tmp_path):
    published(folder := tmp_path / "live", 1)
    with Publisher(fork := shutil.copytree(folder, tmp_path / "fork")) as publisher:
        for _ in range(3):
            publisher.publish(0)
    replica = published(folder, 6, 2)
    for n in 2, 3, 4:
        shutil.copy(version(fork, n), folder)
    with pytest.raises(ValueError, match="not the file that was published"):
        replica.refresh(number)


def test_damage_to_later_versions_does_not_stop_a_rollback(tmp_path):
    replica = published(tmp_path, 5)
    for number in 3, 4, 5:
        version(tmp_path, number).write_bytes(b"")
    assert replica.refresh(2) == replica.params == 2


def test_a_version_may_be_dropped_as_a_replica_goes_to_it(tmp_path):
    replica, read = published(tmp_path, 5), _tensors.read

    def late(path, unneeded):
        published(tmp_path, 6, 6)
        return read(path, unneeded)

    with mock.patch.object(_tensors, "read", late), pytest.raises(ValueError, match="4 to 6"):
        replica.refresh(2)


def test_the_list_of_versions_is_as_documented_and_is_checked(tmp_path):
    replica = published(tmp_path, 4)
    fields = json.loads((path := tmp_path / "latest.json").read_text())
    sums = [opened(version(tmp_path, n))[0]["checksum"] for n in range(1, 5)]
    assert fields["kept"] == [[1, sums[:3]], [4, sums[3:]]]
    words = {"check": [fields["stream"], "4", sums[3]]}
    words["kept_check"] = [fields["check"], "1", *sums[:3], "4", sums[3]]
    for name, each in words.items():
        assert fields[name] == xxhash.xxh3_128_hexdigest(" ".join(each).encode())
    for kept in [[2, sums[:3]], [4, sums[3:]]], [], 7:
        path.write_text(json.dumps(fields | {"kept": kept}))
        with pytest.raises(ValueError, match=r"latest\.json is damaged"):
            replica.refresh(2)
    published(tmp_path, 5, 5)  # Nothing says any longer which of the files were published.
    assert_keeps(tmp_path, [5])
