"""A job's record: its dated events, in a file of JSON lines. docs/records.md describes the format."""
