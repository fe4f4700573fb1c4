"""Finds and caches builds of the native kernel. A library appears atomically, and is never changed."""

import fcntl
import hashlib
import os
import platform
import shutil
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from collexport.native import compiler
from collexport.native.compiler import BuildError

# How long to wait for another process's build. That process may be suspended, so we then make our own.
LOCK_TIMEOUT_SECONDS = 120.0
POLL_SECONDS = 0.2
RETRY_SECONDS = 86400


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    cache = cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")
    # With no home folder the tilde stays, and would become a folder wherever the job runs.
    return Path(cache if os.path.isabs(cache) else "/nonexistent", "collexport")


def environment_folder() -> Path:
    return Path(sys.prefix, "lib", "collexport")


def file_name() -> str:
    """Returns the library's name, which depends on torch, Python, the C library and our source."""
    digest = hashlib.sha256(repr((compiler.CONSTANTS, platform.libc_ver(), sys.hexversion)).encode())
    sources = sorted(path for path in compiler.SOURCES.iterdir() if path.is_file())
    for path in (compiler.torch_folder() / "version.py", *sources):
        digest.update(path.read_bytes())
    return f"native-{sysconfig.get_config_var('SOABI')}-{digest.hexdigest()[:16]}.so"


def find() -> Path | None:
    with suppress(BuildError, OSError):
        if folders := [folder for folder in (environment_folder(), cache_folder()) if os.path.isdir(folder)]:
            name = file_name()
            return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)
    return None


def lock_name(library: Path) -> str:
    """Returns a short name for building that library."""
    return f"build-{hashlib.sha256(os.fsencode(library)).hexdigest()[:16]}"


def check_no_recent_failure(library: Path) -> None:
    """Raises BuildError if its latest build has failed, since an automatic retry would only waste time."""
    with suppress(OSError):
        if time.time() - (log := library.with_suffix(".log")).stat().st_mtime < RETRY_SECONDS:
            raise BuildError(f"its latest build has failed, as {log} shows. `collexport build` tries again.")


def build(folder: Path, limit_seconds: float | None = compiler.LIMIT_SECONDS) -> Path:
    """Returns the library in `folder`, and compiles it first if it is missing. Raises BuildError."""
    try:
        if not (library := folder / file_name()).exists():
            compiler.find_compiler()
            folder.mkdir(0o755, parents=True, exist_ok=True)
            with _build_lock(library) as has_lock:
                if not library.exists():
                    _compile(library, has_lock, limit_seconds)
        return library
    except OSError as error:
        remedy = "Set XDG_CACHE_HOME to a folder that you can write to."
        raise BuildError(f"{folder} cannot be used ({error.strerror or error}). {remedy}") from None


@contextmanager
def _build_lock(library: Path) -> Iterator[bool]:
    """Yields whether we have the lock. It only avoids duplicate work, and is released if its process dies."""
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    with open(library.with_suffix(".lock"), "a") as lock:
        has_lock = False
        with suppress(OSError):  # a file system without locks
            while not (has_lock or library.exists()) and time.monotonic() < deadline:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    has_lock = True
                except BlockingIOError:
                    time.sleep(POLL_SECONDS)
        yield has_lock


def _compile(library: Path, has_lock: bool, limit_seconds: float | None) -> None:
    log, prefix = library.with_suffix(".log"), f"{library.stem}.building-"
    for left in library.parent.glob(f"{prefix}*") if has_lock else ():
        with suppress(OSError):  # what a killed build has left; locks may not reach across nodes
            if time.time() - left.stat().st_mtime > 3 * compiler.LIMIT_SECONDS:
                shutil.rmtree(left)
    with TemporaryDirectory(prefix=prefix, dir=library.parent, ignore_cleanup_errors=True) as scratch:
        try:
            made = compiler.compile_in(Path(scratch), limit_seconds)
        except BuildError as error:
            log.write_text(f"{error}\n{error.output}")
            raise BuildError(f"{error} The output is in {log}." if error.output else str(error)) from None
        with open(made, "rb") as file:
            os.fsync(file.fileno())
        made.chmod(0o755)
        try:
            os.link(made, library)
        except FileExistsError:
            pass  # another node was quicker, and on NFS its ranks would crash if it were replaced
        except OSError:  # a file system without hard links
            made.replace(library)
    log.unlink(missing_ok=True)
