"""Describes a frame's variables, from another thread, while the script runs.

It runs none of the user's code: no `__repr__`, `__len__`, `__getattr__`, property or metaclass. So it goes by the real
type, and reads an object only through the methods of a base class that it knows. It never looks at a tensor's values.
Its work is bounded, whatever the size of an object, since it looks at only a few items, and only two levels deep.
"""

from __future__ import annotations

import _thread
import sys

from .channel import as_json
from .frames import frames_of, unwound
from .script import uncaught
from .waits import is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from types import FrameType
    from typing import Any

    Variable = tuple[str, str, list[tuple[str, str]]]  # Its name, its description, and the named strings in that.
    Scope = tuple[str, int, str, list[Variable], int]  # File, line, function, variables, and how many are left out.

FRAMES, VARIABLES, STRING_CHARS, ITEMS = 12, 40, 200, 6
_NAMES_READ, _NAME_CHARS, _INT_BITS, _DEPTH = 1000, 60, 128, 2
_MOST_THREADS, _THREADS_READ = 4, 128
_ALL_BYTES = 24_000
_OPTIMIZED = 0x1
_MRO, _NAME, _DICT, _MODULE = (vars(type)[name].__get__ for name in ("__mro__", "__name__", "__dict__", "__module__"))
_SLOTS = (type(vars(type)["__name__"]), type(vars(type(sys))["__dict__"]))
_CODE = (type, type(sys), type(len), type(lambda: None))
_BRACKETS = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}


def of_threads(main: int) -> list[list[Scope]]:
    """That thread's scopes, and then those of a few others that run the user's code."""
    error = uncaught(main)
    threads = [of_traceback(error) if error is not None else _of_thread(main)]
    for other in sorted(sys._current_frames().keys() - {main, _thread.get_ident()})[:_THREADS_READ]:
        if len(threads) <= _MOST_THREADS and (scopes := _of_thread(other)):
            threads.append(scopes)
    return threads


def _of_thread(thread: int) -> list[Scope]:
    return of_frames([(frame, frame.f_lineno or 0) for frame in frames_of(thread)])


def of_frames(frames: Sequence[tuple[FrameType, int]]) -> list[Scope]:
    """Takes each frame with its line, innermost first, and describes those of the user's own code."""
    scopes: list[Scope] = []
    room = _ALL_BYTES
    own = [depth for depth, (frame, _) in enumerate(frames) if is_users(frame.f_code.co_filename)]
    for depth in own[:FRAMES]:
        (frame, line), variables = frames[depth], []
        values = _values_of(frame, frames[depth - 1][0] if depth else None)
        names = list(values)
        del names[VARIABLES // 4 : -3 * VARIABLES // 4]  # Arguments come first, and a loop's variables last.
        if room <= _ALL_BYTES // 100:
            names.clear()
        for name in names:
            strings: list[tuple[str, str]] = []
            variable = name[:_NAME_CHARS], describe(name, values[name], strings), strings
            if (size := len(as_json(variable))) <= room:
                variables.append(variable)
                room -= size
        scopes.append((frame.f_code.co_filename, line, frame.f_code.co_name, variables, len(values) - len(variables)))
    return scopes


def of_traceback(error: BaseException) -> list[Scope]:
    return of_frames(unwound(error))


def _values_of(frame: FrameType, callee: FrameType | None) -> dict[str, Any]:
    if not frame.f_code.co_flags & _OPTIMIZED:  # A class's body may keep its variables in a mapping of the user's.
        items = _first(frame.f_globals.items(), _NAMES_READ) if frame.f_code.co_name == "<module>" else []
    elif sys.version_info >= (3, 13):
        items = frame.f_locals.items()  # type: ignore[assignment, unused-ignore]
    else:
        items = _through_snapshot(frame, callee)
    named = ((name, value) for name, value in items if type(name) is str and name.isidentifier())
    return {name: value for name, value in named if not name.startswith("__") and not issubclass(type(value), _CODE)}


def _through_snapshot(frame: FrameType, callee: FrameType | None) -> list[tuple[str, Any]]:
    """Before Python 3.13, `f_locals` leaves a copy in the frame, which would keep a step's tensors alive for good.

    So we empty it, unless the script holds it too. A tracer's callback writes that copy back into the frame when it
    returns, so a frame that is traced is not touched at all. Nor is one that calls `locals()`, which gives that very
    copy: a reading would add every later variable to the script's `hparams = locals()`.
    """
    is_in_callback = callee and "event" in callee.f_code.co_varnames[1:3] and callee.f_code.co_argcount >= 3
    if frame.f_trace or is_in_callback or "locals" in frame.f_code.co_names:
        return []
    code, snapshot = frame.f_code, frame.f_locals
    items = list(snapshot.items())
    if sys.getrefcount(snapshot) <= 3:  # The frame, the variable and the argument.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):  # What `exec` has added stays.
            snapshot.pop(name, None)
    return items


def describe(name: str, value: Any, strings: list[tuple[str, str]], depth: int = 0) -> str:
    """Each string that it shows is added to `strings` with its name, for the launcher to judge if it is a secret."""
    kind = type(value)
    try:
        return (
            _plain(name, value, kind, strings)
            or _array(value, kind)
            or _container(name, value, kind, strings, depth)
            or _instance(value, kind, strings, depth)
        )
    except Exception:  # The script has changed it meanwhile, or a library is not as we know it.
        return f"<{_name_of(kind)}>"


def _plain(name: str, value: Any, kind: type, strings: list[tuple[str, str]]) -> str:
    if value is None or kind is bool or kind is complex or kind is range:
        return repr(value)[:STRING_CHARS]
    if issubclass(kind, _class_of("enum", "Enum")):
        return f"{_name_of(kind)}.{str.__str__(_attributes(value, kind)['_name_'])[:_NAME_CHARS]}"
    if issubclass(kind, int):
        return int.__repr__(value) if (bits := int.bit_length(value)) <= _INT_BITS else f"<int of {bits:,} bits>"
    if issubclass(kind, float):
        return float.__repr__(value)
    if issubclass(kind, _class_of("pathlib", "PurePath")) and _is_from(kind, "pathlib"):
        return f"Path({_plain(name, str(value), str, strings)})"
    if issubclass(kind, str):
        if (size := str.__len__(value)) > STRING_CHARS:  # Its start alone could be the start of a secret.
            return f"<str of {size:,} characters>"
        strings.append((name[:_NAME_CHARS], text := str.__str__(value)))
        return repr(text)
    sized: Any = next((base for base in (bytes, bytearray) if issubclass(kind, base)), None)
    return f"<{sized.__len__(value):,} bytes>" if sized else ""


def _array(value: Any, kind: type) -> str:
    """Shapes, types and devices are kept on the host, so this waits for no GPU."""
    if issubclass(kind, tensor := _class_of("torch._C", "TensorBase")):
        overriders = [base for base in _MRO(kind) if "__torch_dispatch__" in _DICT(base)]
        if not all(_is_from(base, "torch") for base in overriders):  # Even its shape may be the user's code.
            return f"<{_name_of(kind)}>"
        with sys.modules["torch._C"].DisableTorchFunction():
            shape, dtype, device = (getattr(tensor, name).__get__(value) for name in ("shape", "dtype", "device"))
        return f"<{_name_of(kind)} {list(shape)} {str(dtype).removeprefix('torch.')} on {device}>"
    if issubclass(kind, array := _class_of("numpy", "ndarray")):
        return f"<{_name_of(kind)} {list(array.shape.__get__(value))} {_name_of(array.dtype.__get__(value).type)}>"
    if issubclass(kind, (_class_of("numpy", "number"), _class_of("numpy", "bool_"))) and _is_from(kind, "numpy"):
        return str(value)
    if _name_of(kind) == "ArrayImpl" and _is_from(kind, "jaxlib"):
        devices = sorted(value.sharding.device_set, key=lambda device: device.id)
        where = f"{devices[0].platform}:{devices[0].id}" if len(devices) == 1 else f"{len(devices):,} devices"
        return f"<Array {list(value.aval.shape)} {_name_of(value.aval.dtype.type)} on {where}>"
    return ""


def _container(name: str, value: Any, kind: type, strings: list[tuple[str, str]], depth: int) -> str:
    known = (dict, *_BRACKETS, _class_of("collections", "deque"))
    base: Any = next((base for base in known if issubclass(kind, base)), None)
    if base is None:
        return ""
    size = base.__len__(value)
    if size > ITEMS or (size and depth >= _DEPTH):
        return f"<{_name_of(kind)} of {size:,}>"
    if base is dict:
        shown = [_pair(key, item, name, strings, depth + 1) for key, item in _first(dict.items(value), ITEMS)]
    else:
        shown = [describe(name, item, strings, depth + 1) for item in _first(base.__iter__(value), ITEMS)]
    brackets = _BRACKETS.get(base, "{}" if base is dict else "[]")
    comma = "," if base is tuple and size == 1 else ""
    text = f"{brackets[0]}{', '.join(shown)}{comma}{brackets[1]}"
    is_literal = kind is dict or kind is list or kind is tuple or (kind is set and size)
    return text if is_literal else f"{_name_of(kind)}({text if size else ''})"


def _pair(key: Any, item: Any, outer_name: str, strings: list[tuple[str, str]], depth: int) -> str:
    """A key names its value, and so may the dict's own name, as in `passwords = {"db": …}`."""
    name = f"{outer_name[: _NAME_CHARS // 2]}_{key[-_NAME_CHARS // 2 + 1 :]}" if type(key) is str else outer_name
    return f"{describe('', key, strings, _DEPTH)}: {describe(name, item, strings, depth)}"


def _instance(value: Any, kind: type, strings: list[tuple[str, str]], depth: int) -> str:
    """As for `self` or `args`, it shows the first few public attributes."""
    attributes: list[Any] = [] if depth else _first(dict.items(_attributes(value, kind)), _NAMES_READ)
    public = [(name, item) for name, item in attributes if type(name) is str and name.isidentifier() and name[0] != "_"]
    shown = [f" {name[:_NAME_CHARS]}={describe(name, item, strings, _DEPTH)}" for name, item in public[: 2 * ITEMS]]
    more = " …" if len(public) > len(shown) else ""
    return f"<{_name_of(kind)}{''.join(shown)}{more}>"


def _attributes(value: Any, kind: type) -> dict[Any, Any]:
    slots = [slot for base in _MRO(kind) if issubclass(type(slot := _DICT(base).get("__dict__")), _SLOTS)]
    return slots[0].__get__(value) if slots else {}


def _first(items: Iterable[Any], most: int) -> list[Any]:
    return [item for _, item in list(zip(range(most), items, strict=False))]  # No other thread runs within `list`.


def _class_of(module: str, name: str) -> Any:
    """An empty tuple, of which nothing is a subclass, unless the script has loaded it."""
    loaded = sys.modules.get(module)
    found = vars(loaded).get(name) if type(loaded) is type(sys) else None
    return found if issubclass(type(found), type) else ()


def _is_from(kind: type, package: str) -> bool:
    return type(module := _MODULE(kind)) is str and module.partition(".")[0] == package


def _name_of(kind: type) -> str:
    return str.__str__(_NAME(kind))[:_NAME_CHARS]
