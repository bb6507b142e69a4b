"""A user's own Python files, which register backbones, heads and rules."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from jaxcovid.errors import InputError
from jaxcovid.runtime import storage


def digest_of(plugin: str | Path) -> str:
    return storage.digest(Path(plugin).read_bytes().hex())


def run_plugins(paths: Iterable[str | Path]) -> None:
    """Import each file once."""
    for path in map(Path, paths):
        if not path.is_file() or path.suffix != ".py":
            raise InputError(f"The plugin {path} is not a Python file.")
        name = f"jaxcovid_plugin_{digest_of(path)}"
        if name in sys.modules:
            continue
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
