"""A per-user cache of compiled programs, for a quick second start."""

import contextlib
import functools
import platform
import warnings
from pathlib import Path

import jax

from jaxcovid.runtime import storage, user_cache
from jaxcovid.runtime.progress import log
from jaxcovid.runtime.target import cpu_features


@functools.cache
def keep_compiled_programs() -> None:
    """Turn JAX's persistent cache on, unless the user has set it up or the folder is not safe."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    with contextlib.suppress(OSError):
        if folder := program_folder():
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            # JAX compiles such a program afresh, and needs nothing of the user.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")


def program_folder() -> Path | None:
    """A private folder of whole programs, or None if others could put theirs in its place."""
    # A home folder may be shared by machines that cannot run each other's code.
    names = ("programs", storage.digest(platform.machine(), cpu_features()))
    folder = user_cache.root().joinpath(*names)
    was_open = folder.exists() and bool(folder.stat().st_mode & user_cache.OTHERS_WRITE)
    user_cache.private_folder(*names)
    if any(map(user_cache.others_can_replace_in, (folder, *folder.parents[:2]))):
        log.warning(
            "Others can write to %s, so compiled programs are not kept there. Use "
            "`chmod go-w` on it, or set JAXCOVID_CACHE to a folder of your own.",
            user_cache.root(),
        )
        return None
    checked = folder / user_cache.PROGRAMS_CHECKED
    since = checked.stat().st_mtime_ns if checked.exists() else 0
    checked.touch()
    for program in folder.glob(user_cache.PROGRAM):
        with contextlib.suppress(FileNotFoundError):
            if was_open or (program.stat().st_mtime_ns >= since and not _is_whole(program)):
                program.unlink()
    return folder


def _is_whole(program: Path) -> bool:
    """A kill or a full disk leaves part of one, which JAX would never replace."""
    from jax._src.compilation_cache import decompress_executable

    try:
        return bool(decompress_executable(program.read_bytes()))
    except Exception:  # each compressor has its own
        return False
