from tracker.logs.patterns import StepPattern

__all__ = ["StepPattern"]
