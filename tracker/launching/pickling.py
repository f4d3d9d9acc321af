"""A call on its way to the ranks, and their results and exceptions on their way back.

cloudpickle sends a script's or a notebook's classes by value. If they came back in that way, loading them would replace
the caller's own methods with copies that no longer see its globals. So both sides keep a list of those classes, and a
rank refers to them by their place in it.
"""

import contextlib
import inspect
import io
import linecache
import marshal
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import IO, Any, NamedTuple

import cloudpickle

_SEARCH_DEPTH = 6
loading = threading.Lock()
"""It is held while a rank loads its call, and so imports the function's modules."""


class FunctionCall(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


# ---- On the way out ----


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.classes: list[type] = []
        self.files: set[str] = set()

    def reducer_override(self, value: object) -> object:
        if type(value) is CodeType:  # cloudpickle would drop its file's name, by which a verdict names a line.
            self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes.append(value)
        return reduced


def dump_call(call: FunctionCall, file: IO[bytes]) -> list[type]:
    """Returns the classes that have gone by value. Raises ValueError."""
    pickler = _CallPickler(file)
    try:
        pickler.dump(tuple(call))
    except Exception as error:
        parts = {f"the function {name_of(call.function)}": call.function}
        parts |= {f"args[{place}]": value for place, value in enumerate(call.args)}
        parts |= {f"kwargs[{name!r}]": value for name, value in call.kwargs.items()}
        raise ValueError(
            f"The ranks cannot be sent {_unpicklable(parts) or 'this call'}: {error}. Make it inside the function"
        ) from error
    # A cell is in no file, and both a traceback and `inspect.getsource` need its text.
    sources = {name: (0, None, linecache.getlines(name), name) for name in pickler.files if name in linecache.cache}
    pickler.dump((pickler.classes.copy(), sources))  # The pickler remembers the classes, so this only refers to them.
    return pickler.classes


def load_call(file: IO[bytes]) -> tuple[FunctionCall, list[type]]:
    unpickler = pickle.Unpickler(file)
    with loading:
        call, (classes, sources) = unpickler.load(), unpickler.load()
    linecache.cache.update(sources)
    return FunctionCall(*call), classes


# ---- On the way back ----


def _callers_class(place: int) -> type:
    raise AssertionError("only its name is pickled, and `_ResultUnpickler` knows what that stands for")


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], classes: Sequence[type]) -> None:
        super().__init__(file)
        self._places = {id(one): place for place, one in enumerate(classes)}

    def reducer_override(self, value: object) -> object:
        place = self._places.get(id(value))
        return super().reducer_override(value) if place is None else (_callers_class, (place,))


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: Sequence[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        is_ours = (module, name) == (__name__, _callers_class.__name__)
        return self._classes.__getitem__ if is_ours else super().find_class(module, name)


def dump_result(result: object, file: IO[bytes], classes: Sequence[type]) -> None:
    """Raises PicklingError or OSError."""
    try:
        _ResultPickler(file, classes).dump(result)
    except OSError:
        raise
    except Exception as error:
        raise pickle.PicklingError(f"{_unpicklable({'result': result}) or 'result'}: {error}") from error


def load_result(file: IO[bytes], classes: Sequence[type]) -> Any:
    return _ResultUnpickler(file, classes).load()


def dump_error(error: BaseException, file: IO[bytes], classes: Sequence[type]) -> None:
    """In the first form that comes back with the same words. Many exceptions cannot be made from their own `args`."""
    for form in (error, _Rebuilt(error, vars(error)), _Rebuilt(error, {})):
        with contextlib.suppress(Exception):
            _ResultPickler(trial := io.BytesIO(), classes).dump(form)
            if str(load_result(io.BytesIO(trial.getvalue()), classes)) == str(error):
                file.write(trial.getvalue())
                return
    pickle.dump(RuntimeError(f"{type(error).__name__}: {error}"), file)


class _Rebuilt(NamedTuple):
    """It is loaded as that exception, without a call of its `__init__`."""

    error: BaseException
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self.error), self.error.args, self.attributes)


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


# ---- What cannot be pickled ----


class _Nowhere:
    def write(self, data: object) -> None:
        pass


def _unpicklable(parts: Mapping[str, object], depth: int = _SEARCH_DEPTH) -> str:
    """Names the innermost part at fault, as in `args[0].lock`, since pickle itself names only a type."""
    for name, value in parts.items():
        try:
            cloudpickle.dump(value, _Nowhere())
        except Exception:
            with contextlib.suppress(Exception):
                if depth and (inner := _unpicklable(dict(_parts_of(name, value)), depth - 1)):
                    return inner
            return name
    return ""


def _parts_of(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, FunctionType):
        used = inspect.getclosurevars(value)
        for variable, part in {**used.globals, **used.nonlocals}.items():
            if part is not value:
                yield f"{value.__name__}'s variable {variable}", part
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r}]", part) for key, part in items)
    else:
        yield from ((f"{name}.{attribute}", part) for attribute, part in vars(value).items())
