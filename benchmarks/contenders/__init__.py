"""One module for each tool, so that a run imports only its own.

`serve(size, port)` returns once its server listens. `Member(index, size, port)` returns once it has its `rank` and
its `roster`. A member may also have `barrier()`, `get()` and `log(line)`.
"""
