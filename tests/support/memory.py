import os
import shutil
import sys


def in_memory():
    """A folder where a sync costs nothing, if there is one with room that can hold programs. Otherwise None."""
    folder = "/dev/shm"
    if sys.platform == "linux" and os.access(folder, os.W_OK):
        has_room = shutil.disk_usage(folder).free > 2 << 30
        return folder if has_room and not os.statvfs(folder).f_flag & os.ST_NOEXEC else None
    return None
