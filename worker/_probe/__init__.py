"""Looks at the main thread of this process from another thread: where it is, what it waits in, and whether it moves.

    startup/     the `sitecustomize` that loads this package into a launcher's child
    reporter     the probe's thread, which talks to the launcher through `channel`, and arms `dumps`
    sampler      runs the readers, here and in a worker that has no launcher
    readers/     one class for each thing that is read
    debugger/    pdb for `tracker debug`, loaded only under --debug
    training/    what torch tells us of the script's models, steps and batches
    warm/        holds a process back for a warm restart, and makes the script's imports early

The package is loaded by its path into users' processes, which may belong to any environment from Python 3.10 on. So it
imports nothing else of ours. Of the standard library it takes only what is built in or loaded already, and only at the
top of a file: later, the script's folder is on the path, and may hold a `json.py` of its own.
"""
