"""What the library and the tracker both need. Private."""
