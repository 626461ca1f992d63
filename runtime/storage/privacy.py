"""Whether only this user can have written a file or a folder."""

import grp
import os
import pwd
import stat


def exposure(status: os.stat_result) -> str | None:
    """How another user could change it, if one could. The superuser can change anything, and so does not count."""
    if status.st_uid not in (os.geteuid(), 0):
        return f"belongs to user {status.st_uid}"
    if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)):
        return "can be written by other users"
    return None


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of the same name, and make every new folder writable by it."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}


def open_private(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener` whose new files only this user can read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
