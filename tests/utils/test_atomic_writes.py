"""A write that fails names its path, and loses neither the old file nor a finished new one."""

import errno
from pathlib import Path

import pytest

from skconv._utils.atomic_writes import create_atomic_path, open_atomic


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "result.bin").write_bytes(b"old")
    return path


def test_a_write_protected_file_is_unchanged(path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"result\.bin.*write-protected"), open_atomic(path):
        pass
    assert path.read_bytes() == b"old"


def test_a_full_disk_error_names_the_path(path):
    with pytest.raises(OSError, match=r"result\.bin: No space") as error_info, open_atomic(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert error_info.value.errno == errno.ENOSPC
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_read_error_does_not_name_the_output(path):
    with pytest.raises(FileNotFoundError, match=r"^(?!.*Cannot write).*absent"), open_atomic(path):
        (path.parent / "absent").read_bytes()


def test_a_finished_result_survives_a_failed_rename(path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(errno.EACCES, "The file is in use")

    monkeypatch.setattr(Path, "replace", raise_permission_error)
    with pytest.raises(PermissionError, match="kept as") as error_info, open_atomic(path) as file:
        file.write(b"new")
    (temporary_path,) = path.parent.glob(".*.partial")
    assert (path.read_bytes(), temporary_path.read_bytes()) == (b"old", b"new")
    assert str(temporary_path) in str(error_info.value)


def test_a_file_written_by_path_keeps_the_mode_and_may_have_a_long_name(path):
    path = path.rename(path.with_name("a" * 250))
    path.chmod(0o640)
    mode = path.stat().st_mode
    with create_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(b"new")
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), path.stat().st_mode) == (b"new", mode)


def test_a_new_file_has_the_default_mode(path):
    with open_atomic(new_path := path.with_name("new.bin")) as file:
        file.write(b"new")
    assert new_path.stat().st_mode == path.stat().st_mode
