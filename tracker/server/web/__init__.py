"""The HTTP server: a status page, its data, and metrics. It needs the extra `web`."""
