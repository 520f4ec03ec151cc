"""Reports how well the guides serve a file of JSON schemas. Exits with 1 if anything invalid gets through.

A line is {"id": ..., "schema": ..., "tests": [{"valid": true, "data": ...}]}, as in MaskBench, or a bare schema.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import uvloop
from msgspec import Struct
from tqdm import tqdm

from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.guides.compiler.compiled import CompiledConstraint
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.retry import RetryingGuide
from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.constraint import Constraint, Schema
from asyncspec.types.errors import GuideError, RequestError, StartupError
from asyncspec.types.guide import Guide
from loadtest.instances import as_offered
from loadtest.table import table
from loadtest.workload import WorkloadError, read_records

DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_BYTES = 16
BUDGETS = (200, 4000)  # tokens for a sample; the second is for a schema whose shortest value needs more


class Instance(Struct):
    valid: bool
    data: Any


class SchemaTests(Struct):
    """One line of the file."""

    schema: Schema
    id: str | int = ""
    tests: list[Instance] = []


class Report(Struct):
    counts: Counter[str] = msgspec.field(default_factory=Counter)
    refusals: Counter[str] = msgspec.field(default_factory=Counter)  # by cause
    findings: list[tuple[str, str]] = []  # what happened, and the details

    def add(self, what: str, entry: SchemaTests, detail: object) -> None:
        self.counts[what] += 1
        self.findings.append((what, f"{entry.id}: {detail!s:.300}"))

    @property
    def faults(self) -> list[tuple[str, str]]:
        return [finding for finding in self.findings if finding[0] in ("let through", "invalid sample")]


class RandomWriter:
    """Writes random replies. Half of its picks favour one-byte tokens, or it would seldom close a string."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self.tokenizer = tokenizer
        self.random = random.Random(seed)
        self.bytes = np.array([len(piece) == 1 for piece in tokenizer.pieces])
        self.punctuation = np.array([piece in (b'"', b",", b"[", b"]", b"{", b"}") for piece in tokenizer.pieces])

    def write(self, guide: Guide) -> str:
        tokens = []
        while (token := self.pick(guide)) not in self.tokenizer.eos_ids:
            moved = guide.after(token)
            tokens += [] if moved.retry else [token]
            guide = moved.retry or moved
        return self.tokenizer.decode(tokens)

    def pick(self, guide: Guide) -> int:
        if (forced := guide.forced()) is not None:
            return forced
        mask = guide.mask()
        assert mask is not None
        allowed = np.unpackbits(mask.view(np.uint8), count=len(self.bytes), bitorder="little").view(bool)
        favoured = allowed & self.random.choice([self.punctuation, self.bytes, allowed, allowed])
        choices = np.flatnonzero(favoured if favoured.any() else allowed)
        return int(choices[self.random.randrange(len(choices))])


async def measure(entries: list[SchemaTests], tokenizer: Tokenizer, samples: int, seed: int) -> Report:
    report, writer = Report(), RandomWriter(tokenizer, seed)
    compiler = GuideCompiler(tokenizer, "auto")
    try:
        for entry in tqdm(entries, unit="schema", disable=None):
            report.counts["schemas"] += 1
            try:
                compiled = await compiler.compile(Constraint(json=entry.schema))
                _try_instances(entry, compiled, report)
            except RequestError as error:
                report.add("refused", entry, error)
                keyword = re.match(r'"(\S+)" at #', str(error))
                report.refusals[keyword[1] if keyword else f"{error!s:.60}"] += 1
                continue
            report.counts["served"] += 1
            report.counts["narrowed"] += bool(compiled.report.notes)
            if samples:
                budgeted = await compiler.compile(Constraint(json=entry.schema, finish_within_budget=True))
                for _ in range(samples):
                    _try_sample(entry, budgeted, writer, report)
    finally:
        compiler.close()
    return report


def _try_instances(entry: SchemaTests, compiled: CompiledConstraint, report: Report) -> None:
    def admits(value: Any) -> bool:
        assert isinstance(first, RetryingGuide)
        position: Position | None = first.position
        data = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
        for start in range(0, len(data), CHUNK_BYTES):
            if position is not None:
                position.mask()  # as in a reply, where each mask refills the lexer's fuel
                position = position.read(data[start : start + CHUNK_BYTES])
        return position is not None and position.can_end

    first = compiled.start(sys.maxsize)
    for test in entry.tests:
        report.counts["valid" if test.valid else "invalid"] += 1
        if admits(test.data):
            if test.valid:
                report.counts["admitted as written"] += 1
            else:
                report.add("let through", entry, json.dumps(test.data))
        elif test.valid and not admits(as_offered(test.data, entry.schema)):
            report.add("blocked", entry, json.dumps(test.data))


def _try_sample(entry: SchemaTests, compiled: CompiledConstraint, writer: RandomWriter, report: Report) -> None:
    report.counts["samples"] += 1
    problem: Exception | None = None
    for budget in BUDGETS:
        try:
            text = writer.write(compiled.start(budget))
        except (RequestError, GuideError) as error:
            problem = error
            continue
        try:
            compiled.check(text)
        except GuideError as error:
            report.add("invalid sample", entry, f"{error} {text!r}")
        return
    report.add("unfinished sample", entry, problem)


def describe(report: Report) -> str:
    def row(label: str, count: int, among: str) -> list[str]:
        total = report.counts[among]
        return [label, f"{count} of {total}", f"{count / total:.1%}" if total else "-"]

    counts = report.counts
    rows = [
        row("Schemas served", counts["served"], "schemas"),
        row("Served with a note of narrowing", counts["narrowed"], "served"),
        *(row(f"Refused: {cause}", count, "schemas") for cause, count in report.refusals.most_common()),
        row("Valid instances admitted as written", counts["admitted as written"], "valid"),
        row(
            "Valid instances blocked, undeclared keys and the order of required keys aside", counts["blocked"], "valid"
        ),
        row("Invalid instances let through", counts["let through"], "invalid"),
        row("Sampled outputs that are invalid", counts["invalid sample"], "samples"),
        row("Sampled outputs that did not finish", counts["unfinished sample"], "samples"),
    ]
    return table([["", "Count", "Share"], *rows])


def read_schemas(path: Path) -> list[SchemaTests]:
    entries = []
    for line, record in read_records(path):
        wrapped = record if isinstance(record, dict) and "schema" in record else {"schema": record}
        try:
            fields = {"id": f"line {line}"} | {key: value for key, value in wrapped.items() if value is not None}
            entries.append(msgspec.convert(fields, SchemaTests, strict=False))
        except msgspec.ValidationError as error:
            raise WorkloadError(f"{path}, line {line}: not a schema with its tests ({error}).") from None
    if not entries:
        raise WorkloadError(f"{path} holds no schemas.")
    return entries


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.coverage", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER, help="a model's name or folder (%(default)s)")
    parser.add_argument("--samples", type=int, default=2, metavar="N", help="random replies a schema (%(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="list each refusal and each blocked instance too")
    args = parser.parse_args(argv)
    try:
        entries = read_schemas(args.file)
        report = uvloop.run(measure(entries, Tokenizer(Checkpoint(args.tokenizer)), args.samples, args.seed))
    except (WorkloadError, StartupError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    for what, detail in report.findings if args.verbose else report.faults:
        print(f"{what}: {ascii(detail)[1:-1]}")
    print(describe(report))
    if report.faults:
        sys.exit(1)


if __name__ == "__main__":
    main()
