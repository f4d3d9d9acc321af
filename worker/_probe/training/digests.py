"""What a batch holds. It runs none of the script's code, and reads only the CPU's memory."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_PARTS = 2048
_MOST_BYTES, _PIECES = 1 << 20, 64  # Of one batch. Of a larger one, pieces from all over each tensor are read.
_PLAIN = (str, bytes, int, float, bool, type(None))


def plain_tensors() -> Any:
    """A context in which no subclass or mode of tensors runs code of its own."""
    return sys.modules["torch"]._C.DisableTorchFunction()


def digest_of(batch: Any) -> int | None:
    """None if some part cannot be read, since that may be the part that differs."""
    torch, zlib, ctypes = (sys.modules.get(name) for name in ("torch", "zlib", "ctypes"))
    if not (torch and zlib and ctypes and (leaves := _leaves(batch))):
        return None
    digest, allowance = 0, _MOST_BYTES // len(leaves)
    for leaf in leaves:
        if type(leaf) in _PLAIN:
            digest = zlib.crc32(ascii(leaf[:allowance] if type(leaf) in (str, bytes) else leaf).encode(), digest)
        elif span := _span_of(leaf, torch):
            address, size = span
            if not size:
                continue
            length, gap = (allowance // _PIECES, size // _PIECES) if size > allowance else (size, size)
            for start in range(0, size - length + 1, gap):
                digest = zlib.crc32(ctypes.string_at(address + start, length), digest)
        else:
            return None
    return digest


def largest_tensor(batch: Any) -> int:
    """Its number of elements."""
    tensor = sys.modules["torch"].Tensor
    return max((tensor.numel(leaf) for leaf in _leaves(batch) if type(leaf) is tensor), default=0)


def _span_of(leaf: Any, torch: Any) -> tuple[int, int] | None:
    if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.layout is not torch.strided or leaf.is_nested:
        return None
    if not leaf.is_contiguous() or not torch._C._has_storage(leaf):
        return None
    return leaf.data_ptr(), leaf.nbytes


def _leaves(batch: Any) -> list[Any]:
    """Empty if there are too many."""
    parts, leaves = [batch], []
    for part in parts:
        if (inner := _contents(part)) is None:
            leaves.append(part)
        elif len(parts) + len(inner) > _MOST_PARTS:
            return []
        else:
            parts += inner
    return leaves


def _contents(part: Any) -> Any:
    kind = type(part)
    if issubclass(kind, dict):
        return dict.values(part)
    if issubclass(kind, list | tuple):
        whole = slice(_MOST_PARTS + 1)
        return list.__getitem__(part, whole) if issubclass(kind, list) else tuple.__getitem__(part, whole)
    if issubclass(kind, sys.modules["collections"].UserDict):  # As a tokenizer gives.
        return [vars(part).get("data", ...)]
    is_dataclass = "__dataclass_fields__" in vars(kind) and "__slots__" not in vars(kind)
    return vars(part).values() if is_dataclass else None
