"""The processes that run the user's command: their start, their output and their end."""
