"""`tracker run`, the machine's agent: it claims seats, starts a process for each, and reports how each ends."""
