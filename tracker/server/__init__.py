"""The front doors, which turn traffic into the core's events, and the service that holds them."""
