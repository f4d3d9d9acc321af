"""The rules of a job, with no I/O and no clock.

`Job.handle(event, now)` returns one `Effects`: what to send, what to tell the operator, and what to journal first.
The core calls nobody back, and the server reads it only through `queries`.
"""
