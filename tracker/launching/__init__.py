"""`tracker.launch`: the caller's side, the rank's side, and what passes between them.

caller     starts `tracker run`, shows its output, and returns or raises
pickling   the function on its way out, and results and exceptions on their way back
parcels    how those travel over a socket or ssh
rank       the script that each rank runs

The launcher's part is in cli/called.py and agent/courier.py. Nothing here loads grpcio, click or `worker`, since both
the caller and the ranks would pay for that.
"""
