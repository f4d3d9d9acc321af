"""Whether ranks wait in vain, and for whom.

`observations` gathers the ranks' states into a `scene`. Each source of `evidence` adds edges, and none edits a state.
`graph` walks them to a stall, `policy` says how long that may last, and `watch` acts on it. `words` come last.
"""
