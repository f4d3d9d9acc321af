from tracker.logs.render import PrefixedLines

__all__ = ["PrefixedLines"]
