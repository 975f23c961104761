"""A failed write leaves the existing file intact, and a successful one changes only its content."""

import os
import signal
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

import ou_pymc as ou
from ou_pymc.reporting.output import write_report

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these use POSIX limits, permissions and pipes")


@pytest.fixture(scope="module")
def fit():
    return ou.fit(ou.example("flower"), ou.BM(), seed=1, draws=100, progress=False)


@pytest.fixture(params=["tree", "fit"])
def save(request, fit):
    return fit.data.tree.write if request.param == "tree" else fit.save


def test_full_disk_preserves_existing_file(save, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "result"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ou.InputError, match="No space left"):
        save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"earlier", [path])


@contextmanager
def limit_file_size(max_bytes):
    """Limit file sizes to `max_bytes`, to simulate a full disk."""
    import resource

    original_limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.9])
def test_partial_write_preserves_existing_file(save, tmp_path, fraction):
    path = tmp_path / "result"
    save(path)
    before = path.read_bytes()
    with pytest.raises(ou.InputError, match="Cannot write"), limit_file_size(int(fraction * len(before))):
        save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_home_directory_is_expanded(fit, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fit.save("~/x.nc")
    fit.data.tree.write("~/x.nwk")
    assert ou.open_fit(tmp_path / "x.nc").settings == fit.settings
    assert ou.read_tree(tmp_path / "x.nwk").same_as(fit.data.tree)


def test_path_with_file_as_parent_is_rejected(save, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ou.InputError, match="Cannot write"):
        save(tmp_path / "file" / "result")


def test_write_preserves_permissions_and_symlinks(save, tmp_path):
    path, link = tmp_path / "private", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    save(link)
    assert (stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (0o600, True)
    assert path.stat().st_size > 0


def test_a_read_only_file_is_not_replaced(save, tmp_path, monkeypatch):
    path = tmp_path / "result"
    path.touch(0o444)
    monkeypatch.setattr(os, "access", lambda file, mode: bool(os.stat(file).st_mode & 0o200))  # Even for root.
    with pytest.raises(ou.InputError, match="read-only"):
        save(path)
    assert path.read_bytes() == b""


def test_a_tree_can_be_written_to_a_pipe(tmp_path):
    tree, path = ou.random_tree(5, seed=1), tmp_path / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        tree.write(path)
        assert reader.read() == tree.to_newick() + "\n"


def test_a_report_is_staged_with_default_permissions(tmp_path, monkeypatch):
    modes, original_replace = set(), Path.replace

    def record_replace(source, target):
        modes.add(source.parent.stat().st_mode)
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", record_replace)
    write_report(tmp_path / "out" / "report.html", "page", {"tables/a.csv": b"1"})
    assert modes == {(tmp_path / "out").stat().st_mode}
