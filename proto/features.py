"""What one side of a stream understands beyond the first release. Nothing new goes to a side that has not named it."""

REPORTS = "reports"
"""The tracker reads an Exit's `age`, `time` and `last_lines`."""
COMMITS = "commits"
"""The member keeps the latest `Down.commit`, and shows it in its next Join."""
SPARES = "spares"
"""A spare is told that it is one, so every other member may keep its own deadline for the group to form."""
FULL_VALUES = "full-values"
"""The byte that gives a collective's value its type does not count against the limit."""
WATCH = "watch"
"""The member answers a Look, and tells the tracker what it has Seen."""

PLANNED_ENDS = "planned-ends"
"""The tracker reads `depart`, `ask_grace` and `was_asked`. A launcher obeys `wind_down`."""

QUEUES = "queues"
"""The store knows the operations from APPEND on."""

SPEAKS = "speaks"
"""A launcher may speak for its children, which then need no connection of their own."""

PROGRESS = "progress"
"""The tracker reads steps, paces and warnings. A member answers a Look for a profile."""

PREFLIGHT = "preflight"
"""The tracker reads `checked`."""

VITALS = "vitals"
"""The tracker reads a launcher's vitals."""

ALL = (REPORTS, COMMITS, SPARES, FULL_VALUES, WATCH, PLANNED_ENDS, QUEUES, SPEAKS, PROGRESS, PREFLIGHT, VITALS)
