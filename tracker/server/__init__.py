"""The tracker's process (`service`), one job's `runtime`, and the servers that turn traffic into the core's events."""
