"""`tracker run`: claims seats, starts a process for each, and reports how each ends."""
