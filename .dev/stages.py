"""Runs commands side by side, goes on past those that fail, remembers what has passed, and keeps one report."""

import contextlib
import ctypes
import dataclasses
import hashlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

PASSED, FAILED, BLOCKED, UNFINISHED = "passed", "FAILED", "BLOCKED", "unfinished"


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str | Path]
    sources: str  # A digest of what its result depends on.
    limit: int  # In seconds.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    makes: Sequence[Path] = ()  # They are deleted before it runs, so that none is left over from other sources.
    needs: Sequence[Path] = ()  # It runs after their makers, and only if they are all there.
    after: Sequence[str] = ()  # Stages that must have ended, however they did.
    alone: bool = False  # It runs when nothing else can, with nothing beside it. The report quotes its output.


@dataclasses.dataclass
class Result:
    sources: str
    verdict: str = UNFINISHED
    seconds: float = 0
    output: str = ""


def digest(files: Iterable[Path], *facts: str) -> str:
    """Of contents and not of dates, which a copy to another machine changes."""
    entries = [f"{file} {hashlib.sha256(file.read_bytes()).hexdigest()}" for file in sorted(files)]
    return hashlib.sha256("\n".join([*facts, *entries]).encode()).hexdigest()


def end_with_parent() -> None:
    """Even if this process is killed, no stage goes on using the machine."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGTERM)


class Run:
    """The stages, and their results in `folder`. The report is rewritten as each stage ends."""

    def __init__(self, stages: Sequence[Stage], folder: Path, title: str, copy_to: Path | None = None) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self.folder, self.title = folder, title
        self.reports = [place / "report.md" for place in (folder, copy_to) if place]
        for report in self.reports:
            report.parent.mkdir(parents=True, exist_ok=True)
        self.state = folder / "results.json"
        saved = json.loads(self.state.read_text()) if self.state.exists() else {}
        self.results: dict[str, Result] = {}
        for stage in stages:
            result = Result(**saved[stage.name]) if stage.name in saved else Result("")
            if result.sources != stage.sources:
                self.log_of(stage).unlink(missing_ok=True)
                result = Result(stage.sources)
            elif result.verdict == PASSED and not all(file.exists() for file in stage.makes):
                result = Result(stage.sources)
            self.results[stage.name] = result

    def log_of(self, stage: Stage) -> Path:
        return self.folder / f"{stage.name}.log"

    def earlier(self, stage: Stage) -> list[str]:
        makers = [other.name for other in self.stages.values() if set(other.makes) & set(stage.needs)]
        return [*makers, *stage.after]

    def having(self, *verdicts: str) -> set[str]:
        return {name for name, result in self.results.items() if result.verdict in verdicts}

    def choose(self, names: Sequence[str]) -> set[str]:
        """Without names, what is unfinished. Failures get another try only when nothing is, since one may be slow."""
        if not names:
            return self.having(UNFINISHED) or self.having(FAILED, BLOCKED)
        chosen = set(names)
        for stage in reversed(self.stages.values()):
            if stage.name in chosen:
                chosen |= set(self.earlier(stage)) - self.having(PASSED)
        return chosen

    def execute(self, names: Sequence[str] = ()) -> bool:
        """Returns whether the named stages, or else all, have now passed."""
        chosen = self.choose(names)
        for name in chosen:
            self.results[name] = Result(self.stages[name].sources)
        self.save()
        waiting = [stage for stage in self.stages.values() if stage.name in chosen]
        running: dict[int, Started] = {}
        try:
            while waiting or running:
                if stage := self.next_of(waiting, [each.stage for each in running.values()]):
                    waiting.remove(stage)
                    if missing := [file.name for file in stage.needs if not file.exists()]:
                        self.record(stage, Result(stage.sources, BLOCKED, output=f"It needs {', '.join(missing)}."))
                    else:
                        started = Started(stage, self.log_of(stage))
                        running[started.process.pid] = started
                else:
                    ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
                    assert ended
                    started = running.pop(ended.si_pid)
                    self.record(started.stage, started.result())
        finally:
            for started in running.values():
                started.process.terminate()
            for started in running.values():
                started.process.wait()
        return set(names or self.stages) <= self.having(PASSED)

    def next_of(self, waiting: list[Stage], running: list[Stage]) -> Stage | None:
        if any(stage.alone for stage in running):
            return None
        busy = {stage.name for stage in waiting + running}
        ready = [stage for stage in waiting if not busy & set(self.earlier(stage))]
        return min((s for s in ready if not (s.alone and running)), key=lambda s: s.alone, default=None)

    def record(self, stage: Stage, result: Result) -> None:
        self.results[stage.name] = result
        print(f"{stage.name}: {result.verdict} in {result.seconds:.0f} s", flush=True)
        self.save()

    def save(self) -> None:
        fresh = self.state.with_suffix(".new")
        fresh.write_text(json.dumps({name: dataclasses.asdict(result) for name, result in self.results.items()}))
        fresh.replace(self.state)
        for report in self.reports:
            report.write_text(self.report())

    def report(self) -> str:
        lines = [f"# {self.title}", "", f"{len(self.having(PASSED))} of {len(self.stages)} stages have passed.", ""]
        lines += ["| stage | result | seconds |", "|---|---|--:|"]
        lines += [f"| {name} | {result.verdict} | {result.seconds:.0f} |" for name, result in self.results.items()]
        warnings: set[str] = set()
        for name, result in self.results.items():
            if result.output:
                lines += ["", f"## {name}: {result.verdict}", "", "```", result.output, "```"]
            with contextlib.suppress(FileNotFoundError):
                log = self.log_of(self.stages[name]).read_text(errors="replace")
                warnings.update(re.findall(r"^\S+:\d+:\d+: warning: .*", log, re.MULTILINE))
        if warnings:
            lines += ["", "## The compiler's warnings", "", "```", *sorted(warnings), "```"]
        return "\n".join(lines) + "\n"


class Started:
    """A stage's process. `timeout` passes signals on to all that the command starts."""

    def __init__(self, stage: Stage, log: Path) -> None:
        self.stage, self.log, self.start = stage, log, time.monotonic()
        for file in stage.makes:
            file.unlink(missing_ok=True)
        # A build that goes on does not repeat its warnings, so the log keeps the earlier tries.
        with log.open("ab") as output:
            self.offset = output.tell()
            self.process = subprocess.Popen(
                ["timeout", "--verbose", "--kill-after=10", str(stage.limit), *map(str, stage.command)],
                env=os.environ | dict(stage.environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=end_with_parent,
            )

    def result(self) -> Result:
        status = self.process.wait()
        result = Result(self.stage.sources, FAILED if status else PASSED, time.monotonic() - self.start)
        if status or self.stage.alone:
            result.output = excerpt(self.log.read_bytes()[self.offset :].decode(errors="replace"))
        if status:
            result.output += f"\nIt ended with status {status}."
        return result


def excerpt(output: str, length: int = 80) -> str:
    """The end, after the first errors that came before it."""
    lines = [line[:400] for line in output.splitlines()]
    errors = [line for line in lines[:-length] if re.search(r"\b(error|ERROR|FAILED)\b:?( |$)", line)]
    return "\n".join([*errors[:length], *(["..."] if len(lines) > length else []), *lines[-length:]])
