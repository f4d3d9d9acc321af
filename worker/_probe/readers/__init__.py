"""Each reader reads one thing about the process, and adds its keys to the sample.

They are grouped by subject, since each file costs every process 0.2 ms at its start. To add one, subclass
`base.Reader`, list it in `sampler.READERS`, and take its keys in `worker._watch.samples.Sample`. Any key may be missing
there, because a reader that keeps raising is stopped.
"""
