"""Finds the user's function from `module:name` or `path/file.py:name`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import redirect_stdout
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from unknot.cli.output import BadInput
from unknot.core.checks import require_async
from unknot.testing.blame import describe, locate

_MAX_NAMES_SUGGESTED = 8


def load_async(target: str) -> Callable[..., Awaitable[Any]]:
    """The `async def` function that `target` names, seen from the current directory."""
    source, _, name = target.rpartition(":")
    if not source or not name or (source.startswith(".") and not _is_path(source)):
        raise BadInput(
            f"{target!r} names no function: write module:name or path/file.py:name, as in app:main"
        )
    module = _import(source)
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise BadInput(f"{source} has no {name!r}: {_suggest(module)}") from None
    if inspect.isclass(function):
        raise BadInput(f"{target} is a class, not an `async def` function: {_suggest(module)}")
    try:
        require_async("this command", function)
    except TypeError as error:
        raise BadInput(f"{target}: {error}") from None
    return function  # type: ignore[no-any-return]


def load_beside(target: str, option: str, names: Iterable[str]) -> list[Any]:
    """What `names` are in the module that `target` names a function of."""
    source = target.rpartition(":")[0]
    try:
        return [reduce(getattr, name.split("."), _import(source)) for name in names]
    except AttributeError as error:
        raise BadInput(f"{option} takes a name that {source} defines or imports: {error}") from None


def _is_path(source: str) -> bool:
    return source.lower().endswith(".py") or Path(source).name != source


def _import(source: str) -> ModuleType:
    _search_first(Path.cwd())
    path = Path(source).expanduser() if _is_path(source) else None
    if path is not None and not (path.suffix == ".py" and path.is_file()):
        raise BadInput(f"there is no Python file {source!r}, seen from {Path.cwd()}")
    try:
        with redirect_stdout(sys.stderr):  # stdout is for the report
            return _import_file(path.resolve()) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise BadInput(
                f"there is no module {source!r} in {Path.cwd()} or among the installed packages"
            ) from None
        where = locate(error)
        raise BadInput(
            f"importing {source} raised {describe(error)}" + (f" (at {where})" if where else "")
        ) from None


@cache  # a file must not run twice
def _import_file(path: Path) -> ModuleType:
    """Import a file. It can import its neighbours as a script can, or relatively in a package."""
    _search_first(path.parent)
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    if len(parts) > 1:
        _search_first(root)
        return importlib.import_module(".".join(parts))
    name = path.stem.replace(".", "_")
    if name in sys.modules:  # a file named queue.py must not replace the real module
        name = f"_unknot_app_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    sys.path[:] = dict.fromkeys([str(folder), *sys.path])


def _suggest(module: ModuleType) -> str:
    functions = inspect.getmembers(module, inspect.iscoroutinefunction)
    names = [name for name, function in functions if function.__module__ == module.__name__]
    if names:
        return f"its async functions are {', '.join(names[:_MAX_NAMES_SUGGESTED])}"
    return f"{getattr(module, '__file__', None) or module.__name__} defines no async function"
