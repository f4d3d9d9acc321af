from tracker.telling.describe import Sink

__all__ = ["Sink"]
