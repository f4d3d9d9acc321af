"""The client of the protocol, for workers, launchers and commands alike. Private."""
