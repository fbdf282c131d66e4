"""`erabridge check` and `erabridge diff`."""

import asyncio
import gc
import io
import json
import sys
from collections.abc import Coroutine, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import typer
from rich.console import Console
from rich.progress import Progress

from erabridge import environment
from erabridge.cli.arguments import PAIR, Given, checked, header_from
from erabridge.clients import jsonc
from erabridge.files import read_text
from erabridge.options import Options, StartError
from erabridge.redaction import printable
from erabridge_compat import diff as comparison
from erabridge_compat.check import page, reports, runner, terminal
from erabridge_compat.check.cases import CASES
from erabridge_compat.protocol import at
from erabridge_compat.subject import CannotRunError, NamedCall, Subject, target_from

T = TypeVar("T")

_BASELINE_HEADING = (
    "# erabridge baseline, format 1. Each line is a case that is known to fail, in one revision or in all."
)


@dataclass
class Outputs:
    as_json: bool
    junit: str | None
    html: str | None


def named_calls(file: str | None, **by_expectation: list[str] | None) -> list[NamedCall]:
    listed = [] if file is None else _parsed(file, read_text(file))
    entries = enumerate(listed if isinstance(listed, list) else [listed], 1)
    calls = [_call_from(entry, f"{file}, call {number}") for number, entry in entries]
    for expect, pairs in by_expectation.items():
        for name, _, arguments in (pair.partition(PAIR) for pair in pairs or ()):
            try:
                calls.append(_call_from({"name": name, "arguments": json.loads(arguments), "expect": expect}, name))
            except ValueError:
                raise StartError(f"the arguments of {name} are not JSON; write '{{}}' for none") from None
    return calls


def subject_of(
    options: Options, calls: Sequence[NamedCall], denied: Sequence[str] = (), second: Sequence[str] = ()
) -> Subject:
    headers, others = (
        environment.headers(options.headers),
        environment.headers(checked(lambda: dict(map(header_from, second)))),
    )
    env = environment.for_server(options.env)
    return Subject(options.url or options.command, headers, env, options.cwd, calls, denied, others)


def check(subject: Subject, outputs: Outputs, baseline: str | None, write_baseline: bool) -> None:
    if write_baseline and baseline is None:
        raise StartError("--write-baseline needs --baseline FILE")
    known = read_baseline(baseline) if baseline is not None and not write_baseline else []
    report = _run(_check_with_progress(subject))
    if write_baseline:
        known = [(result.case.id, result.revision) for result in report.results if result.status == "failed"]
        _write(baseline, "\n".join([_BASELINE_HEADING, *(f"{id} {revision}" for id, revision in known), ""]))
    for name in sorted(report.unlisted_calls):
        print(printable(f"erabridge: warning: the server does not list the tool {name!r}"), file=sys.stderr)
    report.excuse(known)
    _write(outputs.junit, reports.as_junit(report))
    _write(outputs.html, page.as_html(report))
    if outputs.as_json:
        print(json.dumps(reports.as_json(report)))
    else:
        _escape_what_stdout_lacks()
        terminal.show(report, Console())
    if not report.has_failed and not report.is_complete:
        raise StartError(runner.GONE)
    raise typer.Exit(report.has_failed)


def diff(given: Given, old: str, new: str, calls: Sequence[NamedCall], as_json: bool) -> None:
    targets = checked(lambda: [target_from(old), target_from(new)])
    subjects = [subject_of(given.options([target] if isinstance(target, str) else target), calls) for target in targets]
    differences = _run(comparison.compare(*subjects))
    if as_json:
        print(json.dumps({"format": 1, "same": not differences, "differences": list(map(asdict, differences))}))
    else:
        _escape_what_stdout_lacks()
        for each in sorted(differences, key=lambda each: not each.breaks):
            print(printable(f"{'BREAKING' if each.breaks else 'safe':9} {each.kind} {each.name}: {each.change}"))
        breaking = sum(each.breaks for each in differences)
        print(
            f"Differences: {len(differences)}, of which {breaking} break callers."
            if differences
            else "The servers are the same."
        )
    raise typer.Exit(bool(differences))


async def _check_with_progress(subject: Subject) -> runner.Report:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("finding its revisions", total=None)
        await subject.find_revisions()
        progress.update(bar, total=1 + sum(len(runner.cases_for(revision)) for revision in subject.greetings))
        return await runner.check(
            subject, subject.bridged(), lambda result: progress.update(bar, advance=1, description=result.revision)
        )


def _escape_what_stdout_lacks() -> None:
    """A pipe on Windows has a narrow encoding, and a server's words may be in any script."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _run(work: Coroutine[Any, Any, T]) -> T:
    gc.set_threshold(100_000)  # Each reply is kept until the end, so frequent collections only walk them again.
    try:
        return asyncio.run(work)
    except CannotRunError as error:
        raise StartError(str(error)) from None


def _call_from(entry: Any, place: str) -> NamedCall:
    if not isinstance(at(entry, "name"), str):
        raise StartError(f'{place}: a call is an object with a "name"')
    if unknown := entry.keys() - {"name", "arguments", "expect"}:
        raise StartError(f'{place}: {min(unknown)!r} is not "name", "arguments" or "expect"')
    if not isinstance(entry.get("arguments", {}), dict):
        raise StartError(f"{place}: the arguments must be a JSON object")
    if entry.get("expect", "result") not in ("result", "denied", "approval"):
        raise StartError(f'{place}: "expect" is "result", "denied" or "approval"')
    try:
        json.dumps(entry, allow_nan=False)
    except ValueError:
        raise StartError(f"{place}: JSON has no NaN or Infinity") from None
    return NamedCall(**entry)


def _parsed(path: str, text: str) -> Any:
    try:
        return jsonc.parse(text).value
    except ValueError as error:
        raise StartError(f"{path}: {error}") from None


def read_baseline(path: str) -> list[tuple[str, str | None]]:
    """Lines of cases, or else the report that `--json` printed."""
    text = read_text(path)
    if text.lstrip().startswith("{"):
        if not isinstance(results := at(_parsed(path, text), "results"), list):
            raise StartError(f"{path} is not a report that check --json printed")
        failed = [each for each in results if at(each, "status") in ("failed", "known")]
        return [(str(at(each, "id")), str(at(each, "revision"))) for each in failed]
    revisions, known = {case.id: case.revisions for case in CASES}, list[tuple[str, str | None]]()
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.partition("#")[0].lower().split():
            if words[0] not in revisions or len(words) > 2 or words[-1] not in (words[0], *revisions[words[0]]):
                raise StartError(
                    f"{path}, line {number}: {' '.join(words)!r} is not a case, with or without one of its revisions"
                )
            known.append((words[0], words[1] if words[1:] else None))
    return known


def _write(path: str | None, text: str) -> None:
    try:
        if path is not None:
            Path(path).write_text(text, "utf-8")
    except OSError as error:
        raise StartError(f"cannot write {path}: {error.strerror}") from None
