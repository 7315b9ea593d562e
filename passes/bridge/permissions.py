"""Tells whether another user could replace a library, and so run code in whichever process loads it."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path


def exposure(file: Path) -> str | None:
    """How another user could write to this absolute path, or None. Parts that do not exist yet pass."""
    if os.name != "posix":
        return None
    # This raises on a loop of links, which _entries would follow for ever.
    with contextlib.suppress(FileNotFoundError):
        file.stat()
    # In a user namespace, root's files seem to belong to someone else.
    trusted = {0, os.geteuid(), Path("/").stat().st_uid}
    folders = {file.parent.resolve(), file.resolve().parent}
    for entry in _entries(file):
        try:
            status = entry.lstat()
        except FileNotFoundError:
            continue
        if status.st_uid not in trusted:
            return f"{entry} belongs to another user"
        # In a sticky folder, such as /tmp, others cannot replace what is ours, but they can add a file.
        is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
        if stat.S_ISLNK(status.st_mode) or (is_sticky and entry.resolve() not in folders):
            continue
        if status.st_mode & stat.S_IWOTH:
            return f"any user can write to {entry}"
        if status.st_mode & stat.S_IWGRP and (
            _has_access_list(entry) or not _is_private_group(status.st_gid)
        ):
            return f"a group of users can write to {entry}"
    return None


def _entries(path: Path) -> Iterator[Path]:
    """Each folder, link and file that the system passes on its way to a path."""
    for entry in (*reversed(path.parents), path):
        yield entry
        if entry.is_symlink():
            yield from _entries(entry.parent / entry.readlink())


def _has_access_list(path: Path) -> bool:
    """With an ACL, the group's bits also stand for the users and groups that it names."""
    try:
        return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


def _is_private_group(gid: int) -> bool:
    """Whether this user alone is in the group. Many systems give each user one, and a umask of 002."""
    import grp
    import pwd

    try:
        name, group = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(gid)
    except KeyError:
        return False
    # A directory service need not list its users, so the group must also bear the user's name.
    if group.gr_name != name:
        return False
    return {*group.gr_mem, *(user.pw_name for user in pwd.getpwall() if user.pw_gid == gid)} <= {name}
