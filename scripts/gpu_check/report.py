"""The report, in Markdown, for pasting into a bug."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from gpu_check.environment import ROOT
from gpu_check.steps import Step

_SECRET_NAME = re.compile("TOKEN$|KEY|SECRET|PASSWORD|CREDENTIAL")
_MAX_FAILURES = 12


@dataclass(frozen=True)
class Result:
    step: str
    verdict: str  # "passed", "failed", "out of time" or "not run"
    seconds: float = 0
    summary: str = ""
    details: str = ""

    @classmethod
    def of(cls, name: str, step: Step, status: int | None, output: str, seconds: float) -> "Result":
        verdict = {0: "passed", None: "out of time"}.get(status, "failed")
        summary, details = "", []
        if sanitizer := re.findall(r"(?<!=)={9} .*[^=\n]$", output, re.MULTILINE):
            if "Device not supported" in output:
                return cls(name, "not run", seconds, "compute-sanitizer does not support this GPU")
            details.append("\n".join(dict.fromkeys([*sanitizer[:30], sanitizer[-1]])))
        if step.junit:
            summary, failures = _tests(step.junit) if step.junit.exists() else ("", [])
            details += failures
            explained = bool(failures)
        else:
            figures = step.figures.read_text() if step.figures and step.figures.exists() else ""
            details.append(figures if step.figures else _tail(output, 150))
            explained = not step.figures or "FAILED" in figures
        if verdict != "passed" and not explained:
            details.append(_tail(output, 40))
        return cls(name, verdict, seconds, summary, "\n\n".join(filter(None, details)))


@dataclass
class Report:
    facts: dict[str, str]
    results: list[Result] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(result.verdict in ("passed", "not run") for result in self.results)

    def text(self) -> str:
        lines = ["# Shardline GPU check", ""]
        lines += [f"- {name}: {value}" for name, value in self.facts.items()]
        lines += ["", "| step | result | seconds | |", "|---|---|---:|---|"]
        lines += [
            f"| {r.step} | {r.verdict} | {r.seconds:.0f} | {r.summary} |" for r in self.results
        ]
        for result in self.results:
            if result.details:
                lines += ["", f"## {result.step}", "", "```", result.details.rstrip(), "```"]
        return _redacted("\n".join(lines) + "\n")


def _tests(junit: Path) -> tuple[str, list[str]]:
    """Returns the counts, and one entry for each group of tests that failed with one message."""
    counts, groups = Counter[str](), defaultdict[str, list[tuple[str, str]]](list)
    for case in ElementTree.parse(junit).iter("testcase"):
        if (problem := next((e for e in case if e.tag in ("failure", "error")), None)) is not None:
            counts["failed"] += 1
            name = f"{case.get('classname', '').rpartition('.')[2]}::{case.get('name')}"
            message = problem.get("message", "").partition("\n")[0][:200]
            groups[message].append((name, problem.text or ""))
        elif case.get("name"):  # an interrupted test leaves an entry with no name
            counts["passed" if case.find("skipped") is None else "skipped"] += 1
    failures = [
        f"FAILED {tests[0][0]}"
        + (f", and {len(tests) - 1} more alike" if tests[1:] else "")
        + f"\n{_tail(tests[0][1], 12)}"
        for tests in groups.values()
    ]
    if more := failures[_MAX_FAILURES:]:
        failures[_MAX_FAILURES:] = ["\n".join(failure.partition("\n")[0] for failure in more)]
    return ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())), failures


def _tail(text: str, lines: int) -> str:
    return "\n".join(line[:240] for line in text.splitlines()[-lines:])


def _redacted(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, f"${name}")
    text = re.sub(r"://[^/\s@]+@", "://", text)  # the user and password of a URL
    text = text.replace(f"{ROOT}/", "")
    return text.replace(f"{Path.home()}/", "~/") if Path.home().name else text
