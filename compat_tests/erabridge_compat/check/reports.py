"""A report as JSON, as JUnit XML, and as one HTML page."""

import re
from collections import Counter
from collections.abc import Iterable
from html import escape
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

from erabridge_compat.check.case import Case
from erabridge_compat.check.cases import CASES
from erabridge_compat.check.checklist import checklist
from erabridge_compat.check.runner import Report, Result
from erabridge_compat.protocol import Json

FORMAT = 1

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: .3rem .5rem; border-bottom: 1px solid #8884; text-align: left; vertical-align: top; overflow-wrap: normal }
thead th, td[class] { white-space: nowrap } th[colspan] { background: #8882 } small { display: block; opacity: .75 }
pre { white-space: pre-wrap; background: #8882; padding: .6rem; font-size: .85em } a { color: inherit }
.passed { color: light-dark(#116329, #56d364) } .failed { color: light-dark(#b3101e, #ff7b72); font-weight: 600 }
.known { color: light-dark(#7d4e00, #e3b341) } .skipped { opacity: .6 }
@media (max-width: 40rem) { :root { font-size: 13px } th, td { padding: .3rem .25rem } .matrix small { display: none } thead th { white-space: normal } }
"""


def inert(text: str) -> str:
    """A server's words, without control codes."""
    return _CONTROL.sub(lambda control: ascii(control[0])[1:-1], text)


def matrix(report: Report) -> dict[Case, dict[str, Result]]:
    rows: dict[Case, dict[str, Result]] = {case: {} for case in CASES}
    for result in report.results:
        rows[result.case][result.revision] = result
    return {case: row for case, row in rows.items() if row}


def failures(report: Report) -> Iterable[tuple[Result, list[str]]]:
    """Each failure once, with the revisions in which it is the same."""
    for row in matrix(report).values():
        for _, same in groupby((each for each in row.values() if each.status == "failed"), lambda each: each.detail):
            results = list(same)
            yield results[0], [result.revision for result in results]


def summary(report: Report) -> str:
    counts = Counter(f"{each.case.level} failed" if each.status == "failed" else each.status for each in report.results)
    return ", ".join(
        f"{counts[kind]} {kind}"
        for kind in ("passed", "MUST failed", "SHOULD failed", "known", "skipped")
        if counts[kind]
    )


def as_json(report: Report) -> Json:
    results = [
        {
            "id": each.case.id,
            "group": each.case.group,
            "level": each.case.level,
            "revision": each.revision,
            "status": each.status,
            "requirement": each.case.requirement,
            "source": each.case.source(each.revision),
            **({"detail": each.detail} if each.detail else {}),
            **({"exchange": each.exchange, "fix": each.case.fix} if each.status in ("failed", "known") else {}),
        }
        for each in report.results
    ]
    about = {
        "format": FORMAT,
        "server": report.server,
        "transport": report.transport,
        "revisions": list(report.greetings),
    }
    items = [item._asdict() for item in checklist(report)]
    return {
        **about,
        "ok": not report.has_failed,
        "results": results,
        "compatibility": report.compatibility,
        "checklist": items,
    }


def as_junit(report: Report) -> str:
    """Only a MUST fails a build, so a SHOULD that fails is shown as skipped, with its message."""
    suites = Element("testsuites", name="erabridge check")
    for revision, results in groupby(report.results, lambda result: result.revision):
        suite = SubElement(suites, "testsuite", name=revision)
        for result in results:
            test = SubElement(
                suite,
                "testcase",
                classname=f"{revision}.{result.case.group}",
                name=result.case.id,
                time=f"{result.seconds:.3f}",
            )
            if result.status != "passed":
                kind = "failure" if result.status == "failed" and result.case.level == "MUST" else "skipped"
                label = {"failed": f"{result.case.level} failed: ", "known": "known failure: "}.get(result.status, "")
                lines = [result.case.requirement, result.case.source(revision), *result.exchange, result.case.fix]
                SubElement(test, kind, message=inert(label + result.detail)).text = (
                    "\n".join(map(inert, lines)) if label else None
                )
        counts = {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped"}
        suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    return tostring(suites, encoding="unicode", xml_declaration=False)


def as_html(report: Report) -> str:
    def text(words: str) -> str:
        return escape(inert(words))

    def table(header: Iterable[str], rows: Iterable[str], kind: str = "") -> str:
        cells = "".join(f"<th>{text(cell)}</th>" for cell in header)
        return f'<div class="scroll {kind}"><table><thead><tr>{cells}</tr></thead>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'

    def cell(result: Result | None) -> str:
        if result is None:
            return "<td></td>"
        word = f'<a href="#{result.case.id}">failed</a>' if result.status == "failed" else result.status
        return f'<td class="{result.status}" title="{text(result.detail)}">{word}</td>'

    rows = []
    for group, cases in groupby(matrix(report).items(), lambda row: row[0].group):
        rows.append(f'<th colspan="{len(report.greetings) + 2}">{group}</th>')
        for case, row in cases:
            name = f'<td><a href="{case.source(next(iter(row)))}">{case.id}</a><small>{text(case.requirement)}</small></td>'
            rows.append(
                f'{name}<td class="level">{case.level}</td>' + "".join(cell(row.get(each)) for each in report.greetings)
            )
    findings = [
        f'<h3 id="{result.case.id}">{result.case.level}: {result.case.id}</h3><p>{text(result.case.requirement)} '
        f"In {', '.join(revisions)}: {text(result.detail)}.</p>"
        + (f"<pre>{'<br>'.join(map(text, result.exchange))}</pre>" if result.exchange else "")
        + f"<p><b>Fix:</b> {text(result.case.fix)}</p>"
        for result, revisions in failures(report)
    ]
    clients = (
        f'<td class="level">{name}</td><td>{text(way["direct"])}</td><td>{text(way["bridged"])}</td>'
        for name, way in report.compatibility.items()
    )
    items = (
        f"<td>{text(item.title)}<small>{text(item.note)}</small></td><td>{item.state}</td>"
        for item in checklist(report)
    )
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
            "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>erabridge check: {text(report.server)}</title><style>{_STYLE}</style>",
            f"<h1>{text(report.server)}</h1><p>Over {report.transport}: {summary(report)}.</p>",
            f"<h2>Compatibility</h2>{table(['client', 'direct', 'through erabridge'], clients)}",
            f"<h2>Cases</h2>{table(['case', 'level', *report.greetings], rows, 'matrix')}",
            *(["<h2>Failures</h2>", *findings] if findings else []),
            f"<h2>Migration checklist</h2>{table(['item', 'state'], items)}</html>",
        ]
    )
