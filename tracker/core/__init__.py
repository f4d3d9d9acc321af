"""The rules of a job, with no I/O and no clock: `Job.handle(event, now)` returns the effects to perform."""
