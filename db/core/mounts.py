"""Whether other hosts may have a file open too, going by the file system that it lies on."""

import re
from pathlib import Path
from typing import NamedTuple

MOUNTS = Path("/proc/self/mounts")
# There are too many network file systems to list, and to take a local one for shared only costs speed.
_LOCAL = {"bcachefs", "btrfs", "ecryptfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
# Of NFS, Lustre and SMB.
_LOCKS_STAY_ON_HOST = {"nolock", "local_lock=all", "local_lock=posix", "local_lock=flock", "localflock", "nobrl"}


class Mount(NamedTuple):
    is_shared: bool = False
    has_local_locks: bool = False  # Other hosts do not see them.


def mount_of(path: Path) -> Mount:
    """`path` is resolved. Only Linux lists its mounts, so elsewhere all count as local."""
    found, depth = Mount(), 0
    for line in MOUNTS.read_text(errors="surrogateescape").split("\n")[:-1] if MOUNTS.exists() else ():
        _, escaped, kind, options, *_ = line.split(" ")
        folder = Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped))
        # Of two at one place, the later hides the earlier.
        if path.is_relative_to(folder) and len(folder.parts) >= depth:
            has_local_locks = kind == "fuse.sshfs" or not _LOCKS_STAY_ON_HOST.isdisjoint(options.split(","))
            found, depth = Mount(kind not in _LOCAL, has_local_locks), len(folder.parts)
    return found
