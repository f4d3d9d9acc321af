"""pdb inside a rank. It is loaded only under `tracker run --debug`, so without that nothing here can be asked for.

    hooks      `breakpoint()`, an uncaught exception and the launcher's request: each may begin a session
    line       one connection to the launcher, which is pdb's stdin and stdout
    session    stops a thread, or walks one that cannot stop, and lets it go again
    commands   what differs from the standard library's pdb

One rule keeps a rank from being held for ever: it waits only while its line is open. The launcher hangs up when the
session, the tracker or the generation has gone, and the kernel does when the launcher has.
"""
