"""Where a thread is that waits in asyncio's loop. Its own stack ends in `select`, whatever its tasks are doing."""

from __future__ import annotations

from .frames import frames_of, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .waits import Frame

_DEEPEST = 64


def with_task(stack: list[Frame], thread: int) -> list[Frame]:
    """Puts the awaits of the loop's main task on top of the stack, through the tasks that it waits for."""
    if len(stack) < 2 or stack[1][2] != "_run_once" or not stack[0][0].endswith("/selectors.py"):
        return stack
    runs = [frame for frame in frames_of(thread) if frame.f_code.co_name == "run_until_complete"]
    task: Any = runs[0].f_locals.get("future") if runs else None
    frames = []
    for _ in range(_DEEPEST):
        awaited: Any = getattr(task, "_coro", None)
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            frames.append(frame)
            awaited = awaited.cr_await
        gathered = (child for child in getattr(task, "_children", ()) if not child.done())
        if (task := getattr(task, "_fut_waiter", None) or next(gathered, None)) is None:
            break
    return listed(frames[::-1][:_DEEPEST]) + stack
