"""Tells the user's own modules from installed libraries and the standard library."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
import types
from pathlib import Path

_STANDARD = sysconfig.get_path("stdlib")
_NEVER_OWN = ("torchguard", "__main__", "__mp_main__", "sitecustomize", "usercustomize")


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def is_installed_path(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD)


def own_file(module: str) -> str | None:
    """The file of an imported module, if it is source code that no installer put there."""
    found = sys.modules.get(module)
    if type(found) is not types.ModuleType or module.partition(".")[0] in _NEVER_OWN:
        return None
    file = vars(found).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or is_installed_path(file):
        return None
    top = file
    for _ in range(module.count(".") + file.endswith("__init__.py")):
        top = os.path.dirname(top)
    folder, name = os.path.split(top)
    return None if name in _installed_in(folder, modified_at(folder)) else file


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str, _stamp: int) -> set[str]:
    """What `pip install --target` has put into a folder of any name."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            lines = record.read_text("utf-8", "replace").splitlines()
            names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return names


def modified_at(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0
