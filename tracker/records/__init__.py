"""A job's record: its dated events, in a file of JSON lines. docs/reference.md describes the format."""
