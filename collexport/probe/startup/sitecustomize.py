# mypy: ignore-errors
"""Enables monitoring in any process that imports torch. `collexport run` puts it on PYTHONPATH.

Every Python of the job runs this, whatever its version and whether or not it has collexport. So it loads
nothing that Python has not loaded already, and keeps to syntax that Python 2 can read.
"""

import os
import sys


class _TorchFinder:
    """Repeats `integrations.import_hook`, since collexport must not be loaded before it is needed."""

    is_asking = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.is_asking:
            return None
        self.is_asking = True
        try:
            specs = (f.find_spec(name, path, target) for f in sys.meta_path[:] if hasattr(f, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.is_asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)
        return spec


class _Loader:
    def __init__(self, spec):
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def exec_module(self, module):
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        try:
            from collexport.probe.lifecycle import enable_by_default
        except Exception:  # this Python has none, or one too old for it; `run` says that no rank was seen
            return
        enable_by_default()


def _import_users_sitecustomize():
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if (getattr(error, "name", None) or str(error).split()[-1]) != __name__:
            raise  # theirs lacks a module, which `site` reports as it always did
    finally:
        sys.modules.setdefault(__name__, ours)


if sys.version_info >= (3, 10):  # noqa: UP036
    sys.meta_path.insert(0, _TorchFinder())
_import_users_sitecustomize()
