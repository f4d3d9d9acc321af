"""A pipeline is a value: a sequence of ops. A `Flow` is one run of it over a stream of records."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tracker.logs import ops as built_in
from tracker.logs.ops import Deduper, Op, Redact, Transform
from tracker.logs.record import Record, is_sound
from worker._common.console import warn
from worker._common.fields import json_fields


@dataclass(frozen=True)
class Pipeline:
    """`only_json_types` drops the fields that ops added and JSON cannot hold. Without it, sinks show their repr."""

    ops: tuple[Transform, ...] = ()
    only_json_types: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", tuple(self.ops))

    def __len__(self) -> int:
        return len(self.ops)

    def __add__(self, other: "Pipeline") -> "Pipeline":
        if not isinstance(other, Pipeline):
            return NotImplemented
        return Pipeline(self.ops + other.ops, self.only_json_types or other.only_json_types)

    def __getitem__(self, index: int | slice) -> "Pipeline":
        return replace(self, ops=self.ops[index] if isinstance(index, slice) else (self.ops[index],))

    def apply(self, records: Iterable[Record]) -> Iterator[Record]:
        """Runs the ops over records that were logged earlier, by the records' own times."""
        flow = Flow(self, warn)
        for record in records:
            yield from flow.push([record], record.time)
        yield from flow.push([], math.inf)


class Flow:
    def __init__(self, pipeline: Pipeline, report: Callable[[str], None]) -> None:
        self._steps = [(op, op.start() if isinstance(op, Op) else op) for op in pipeline.ops]
        self._redactions = [op for op in pipeline.ops if isinstance(op, Redact)]
        self.is_empty = not pipeline.ops
        self.redacts = bool(self._redactions)
        self._sifts = pipeline.only_json_types and any(map(_is_users, pipeline.ops))
        self._report = report
        self._reported: set[int] = set()

    def push(self, records: list[Record], now: float) -> list[Record]:
        for op, step in self._steps:
            if isinstance(step, Deduper):
                step.now = now
                records = step.release() + self._run(op, step, records) + step.release()
            else:
                records = self._run(op, step, records)
        if self._sifts:
            return [replace(record, fields=json_fields(record.fields)) for record in records]
        return records

    def redact(self, records: list[Record]) -> list[Record]:
        """Applies the redactions, and no other op."""
        for redaction in self._redactions:
            records = self._run(redaction, redaction, records)
        return records

    def hide(self, text: str) -> str:
        """For text that reaches people by another way than the log."""
        for redaction in self._redactions:
            text = redaction.hide(text)
        return text

    def _run(self, op: Transform, step: Transform, records: list[Record]) -> list[Record]:
        kept, checked = [], _is_users(op)
        for record in records:
            try:
                result = step(record)
                if checked and result is not None and not is_sound(result):
                    raise TypeError(
                        f"it returned {result!r:.200}; return None, or a Record whose attributes keep their types"
                    )
            except Exception as error:
                # An op's failure loses no line, unless passing the line on could show a secret.
                result = None if isinstance(op, Redact) or not is_sound(record) else record
                self._report_once(op, error, dropped=result is None)
            if result is not None:
                kept.append(result)
        return kept

    def _report_once(self, op: Transform, error: Exception, dropped: bool) -> None:
        if id(op) not in self._reported:
            self._reported.add(id(op))
            fate = "are dropped" if dropped else "skip it"
            self._report(self.hide(f"log op {type(op).__name__} raised {error!r}; such records {fate}"))


def _is_users(op: Transform) -> bool:
    return type(op).__module__ != built_in.__name__
