"""Each file reads one thing about the process, and adds its keys to the sample.

To add a reader, subclass `base.Reader` in a new file, list it in `sampler.READERS`, and take its keys in
`worker._watch.samples.Sample`. Any key may be missing there, because a reader that keeps raising is stopped.
"""
