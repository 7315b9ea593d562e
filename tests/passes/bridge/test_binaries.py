"""No binary is loaded from, or built in, a place that another user could write to."""

import grp
import os
import pwd
import shutil
import stat
from types import SimpleNamespace

import pytest
from support import python

from jitquant.passes.backend import turbo_library
from jitquant.passes.bridge import binaries, build, toolchain

NAME = "library.so"


def write(destination):
    scratch = destination.with_suffix(".new")
    scratch.write_text("code")
    toolchain.install(scratch, destination)


def never(destination):
    pytest.fail(f"{destination} was built")


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A binary in ``home/cache``."""
    monkeypatch.setenv("JITQUANT_CACHE", str(tmp_path / "home/cache"))
    return binaries.obtain(NAME, write)


@pytest.fixture
def group(monkeypatch):
    """The group of every file. It starts as the user's private one."""
    group = SimpleNamespace(
        gr_name="me", gr_mem=[], users=[SimpleNamespace(pw_name="me", pw_gid=os.getegid())]
    )
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: group.users[0])
    monkeypatch.setattr(pwd, "getpwall", lambda: group.users)
    monkeypatch.setattr(grp, "getgrgid", lambda gid: group)
    return group


@pytest.mark.parametrize("umask", [0o000, 0o002, 0o077])
def test_what_is_created_is_safe_under_any_umask(umask, tmp_path, monkeypatch):
    monkeypatch.setenv("JITQUANT_CACHE", str(tmp_path / "a/b/c"))
    previous = os.umask(umask)
    try:
        path = binaries.obtain(NAME, write)
    finally:
        os.umask(previous)
    assert not [entry for entry in tmp_path.rglob("*") if stat.S_IMODE(entry.stat().st_mode) & 0o022]
    assert binaries.obtain(NAME, never) == path


@pytest.mark.parametrize(
    ("entry", "mode"),
    [("home", 0o757), ("home/cache", 0o757), ("home/cache", 0o1777), (f"home/cache/{NAME}", 0o646)],
)
def test_what_anyone_can_write_is_refused(entry, mode, cached, tmp_path):
    (tmp_path / entry).chmod(mode)
    with pytest.raises(binaries.UnsafeCache, match=f"any user can write to {tmp_path / entry}$"):
        binaries.obtain(NAME, never)


def test_nothing_is_created_below_an_open_folder(tmp_path, monkeypatch):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    monkeypatch.setenv("JITQUANT_CACHE", str(tmp_path / "open/cache"))
    with pytest.raises(binaries.UnsafeCache):
        binaries.obtain(NAME, never)
    assert not list((tmp_path / "open").iterdir())


def test_a_sticky_folder_above_the_cache_is_safe(cached, tmp_path):
    (tmp_path / "home").chmod(0o1777)
    assert binaries.obtain(NAME, never) == cached


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("entry", ["home", "home/cache", f"home/cache/{NAME}"])
def test_what_another_user_owns_is_refused(entry, cached, tmp_path):
    os.chown(tmp_path / entry, 12345, -1)
    with pytest.raises(binaries.UnsafeCache, match="belongs to another user"):
        binaries.obtain(NAME, never)


def test_a_private_group_may_write(cached, group):
    cached.parent.chmod(0o775)
    assert binaries.obtain(NAME, never) == cached


@pytest.mark.parametrize("sharing", ["member", "primary group", "name", "access list"])
def test_a_shared_group_may_not(sharing, cached, group, monkeypatch):
    cached.parent.chmod(0o775)
    if sharing == "member":
        group.gr_mem.append("other")
    elif sharing == "primary group":
        group.users.append(SimpleNamespace(pw_name="other", pw_gid=os.getegid()))
    elif sharing == "name":
        group.gr_name = "staff"
    else:
        monkeypatch.setattr(os, "listxattr", lambda path: ["system.posix_acl_access"], raising=False)
    with pytest.raises(binaries.UnsafeCache, match="a group of users can write"):
        binaries.obtain(NAME, never)


@pytest.mark.parametrize("opened", ["first", "second", "home"])
def test_every_folder_on_the_way_through_links_counts(opened, cached, tmp_path, monkeypatch):
    for folder, target in {"first": "../second/link", "second": "../home/cache"}.items():
        (tmp_path / folder).mkdir(mode=0o755)
        (tmp_path / folder / "link").symlink_to(target)
    monkeypatch.setenv("JITQUANT_CACHE", str(tmp_path / "first/link"))
    assert binaries.obtain(NAME, never).samefile(cached)
    (tmp_path / opened).chmod(0o777)
    with pytest.raises(binaries.UnsafeCache, match=f"any user can write to .*{opened}$"):
        binaries.obtain(NAME, never)


def test_a_loop_of_links_is_an_os_error(tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setenv("JITQUANT_CACHE", str(tmp_path / "loop"))
    with pytest.raises(OSError, match="symbolic links"):
        binaries.obtain(NAME, never)


IN_AN_OPEN_CACHE = """
import pytest, torch, jitquant
from jitquant.passes.bridge import build
assert not hasattr(torch.ops.jitquant_turbo, "version")
why = "any user can write to .*set JITQUANT_CACHE"
with pytest.raises(jitquant.ConfigError, match=why):
    jitquant.quantize(torch.nn.Linear(8, 8), target="turbo")
with pytest.warns(jitquant.JitquantWarning, match=why):
    assert build.load() is None
assert not hasattr(torch.ops.jitquant_turbo, "version")
"""


def test_importing_loads_nothing_from_an_open_cache_and_using_says_why(tmp_path):
    for binary in (turbo_library.path(), build.load().__file__):
        shutil.copy(binary, tmp_path)
    tmp_path.chmod(0o777)
    done = python("-c", IN_AN_OPEN_CACHE, JITQUANT_CACHE=str(tmp_path))
    assert done.returncode == 0, done.stderr
