"""Looks at one thread of this process from another: where it is, what it waits in, and whether it moves.

The probe loads this package by its path into users' processes, which may belong to any environment. So it imports
nothing of ours, and of the standard library only what is built in or loaded already: a script may have a `json.py` of
its own.
"""
