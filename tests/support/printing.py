"""A launcher's reading of progress, fed with lines and with no processes."""

from types import SimpleNamespace

from tracker.agent.watch.progress import ProgressReader
from tracker_proto.v1 import tracker_pb2 as pb
from worker._watch.samples import Sample


class Launcher:
    """Reads one seat, once for each second's lines."""

    def __init__(self, pattern="", believed=None):
        self.progress = ProgressReader(range(1), 1, "gpu1", pattern, set() if believed is None else believed, 0)
        self.now, self.steps, self.warnings = 0, pb.Steps(), []

    def sees(self, *seconds, loop=None):
        for lines in seconds:
            self.now += 1
            dated = [(line, 0) for line in lines.split("\n")]
            observer = SimpleNamespace(sample=Sample())
            self.progress.read([SimpleNamespace(seat=0, loop=loop, observer=observer, take_lines=dated.copy)], self.now)
            if seen := self.progress.news(self.now):
                self.steps = seen.steps if seen.HasField("steps") else self.steps
                self.warnings += [warning.text for warning in seen.warnings]
        return self

    @property
    def shown(self):
        return (self.steps.latest.step, self.steps.total) if self.steps.source else None

    @property
    def left(self):
        return self.steps.left if self.steps.HasField("left") else None


def printing(form, steps=range(10, 70, 10)):
    return [form.format(step) for step in steps]


def bar(label="", total=500, unit="it", rest=""):
    return f"{label and label + ': '} 12%|█▏        | {{}}/{total} [00:05<00:40, 11.20{unit}/s{rest}]"
