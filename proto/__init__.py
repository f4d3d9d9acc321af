"""What the tracker and its workers must agree on: messages, errors, addresses, reasons and limits."""

__version__ = "0.2.0"
