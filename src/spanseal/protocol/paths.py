"""Whether a path stays inside a folder. It is worked out on the machine where the tool will run."""

import os
from pathlib import Path


def path_inside(path: str, root: str, base: str = ".") -> bool:
    """Follows `..` and symlinks as they are now. A relative `path` starts from `base`."""
    if not path or not root or path.startswith("~") or "://" in path:
        raise ValueError("Only the tool knows what this path means.")
    top, joined = Path(root).expanduser().resolve(), Path(base).expanduser().absolute() / path
    # After a symlink, the system and a tool that tidies the path first take ".." to different places.
    readings = {Path(reading).resolve().is_relative_to(top) for reading in (joined, os.path.normpath(joined))}
    if len(readings) > 1:
        raise ValueError("The path can be read two ways.")
    return readings.pop()
