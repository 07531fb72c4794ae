"""Tests of the checkpoint file, which the host and the edge agent share."""

import asyncio
from unittest.mock import Mock

import pytest

from adapters import checkpoint_file
from adapters.checkpoint_file import CheckpointFile, Position
from domain.errors import CommandError


@pytest.fixture
def checkpoint(tmp_path):
    return CheckpointFile(tmp_path / "state", tmp_path / "data", "store-1")


def test_a_missing_or_different_item_is_lost(checkpoint):
    assert checkpoint.list_lost_sequences(lambda name, counter: None) == []
    checkpoint.write_positions({name: Position(2, "b") for name in ("current", "short", "forked")})
    fingerprints = {("current", 2): "b", ("forked", 2): "x"}
    assert checkpoint.list_lost_sequences(lambda *key: fingerprints.get(key)) == ["short", "forked"]


def test_another_store_or_directory_has_its_own_checkpoint(checkpoint, tmp_path):
    checkpoint.write_positions({"chain": Position(1)})
    assert CheckpointFile(tmp_path / "state", tmp_path / "data", "store-2").read_positions() == {}
    assert CheckpointFile(tmp_path / "state", tmp_path / "moved", "store-1").read_positions() == {}
    assert CheckpointFile(tmp_path / "state", tmp_path / "x/../data", "store-1").read_positions()


def test_a_corrupt_checkpoint_is_an_error_that_names_the_file(checkpoint):
    checkpoint.write_positions({})
    checkpoint.path.write_text("{")
    with pytest.raises(CommandError, match=checkpoint.path.name):
        checkpoint.read_positions()


def test_an_inaccessible_home_directory_means_no_checkpoint(checkpoint, monkeypatch):
    # File modes do not restrict root, which may run the tests.
    monkeypatch.setattr("pathlib.Path.read_bytes", Mock(side_effect=PermissionError(13, "Permission denied")))
    assert checkpoint.read_positions() == {}


@pytest.mark.parametrize("state_home", ["", "relative"])
def test_a_user_without_a_home_has_no_checkpoint_in_the_working_directory(monkeypatch, state_home):
    monkeypatch.setenv("XDG_STATE_HOME", state_home)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", Mock(side_effect=KeyError))
    assert checkpoint_file.get_default_checkpoint_directory().is_absolute()


def test_a_newer_format_is_refused(checkpoint):
    checkpoint.write_positions({})
    checkpoint.path.write_text(checkpoint.path.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(CommandError, match=r"has format 2.*Upgrade"):
        checkpoint.read_positions()


def test_an_unwritable_state_directory_is_replaced_only_by_a_private_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(checkpoint_file, "SHARED_DIRECTORY", tmp_path)
    directory = checkpoint_file.get_default_checkpoint_directory()
    assert (directory.parent, directory.stat().st_mode & 0o777) == (tmp_path, 0o700)
    directory.chmod(0o777)
    assert checkpoint_file.get_default_checkpoint_directory() == tmp_path / "file" / "fiscalflow"


def test_a_write_failure_is_logged_once(checkpoint, tmp_path, caplog):
    (tmp_path / "state").touch()
    for counter in (1, 2):
        checkpoint.write_positions({"chain": Position(counter)})
    assert caplog.text.count("cannot be written") == 1


async def test_positions_are_written_on_entry_periodically_and_on_exit(checkpoint, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "WRITE_INTERVAL_SECONDS", 0.01)
    counter = 1
    async with checkpoint.track_positions(lambda: {"chain": Position(counter)}), asyncio.timeout(30):
        assert checkpoint.read_positions() == {"chain": Position(1)}
        counter = 2
        while checkpoint.read_positions() != {"chain": Position(2)}:
            await asyncio.sleep(0.01)
        counter = 3
    assert checkpoint.read_positions() == {"chain": Position(3)}
