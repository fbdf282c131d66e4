"""A report as one self-contained HTML page."""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import groupby

from erabridge_compat.check.checklist import checklist
from erabridge_compat.check.reports import failures, inert, matrix, summary
from erabridge_compat.check.runner import Report, Result

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h1 { line-height: 1.2 } h3 { margin-bottom: 0 } h3 + p { margin-top: .3rem } a { color: inherit }
table { border-collapse: collapse; width: 100%; overflow-wrap: break-word }
th, td { padding: .3rem .5rem; border-bottom: 1px solid #8884; text-align: left; vertical-align: top }
thead th, td[class] { white-space: nowrap } th[colspan] { background: #8882 }
.matrix thead th { position: sticky; top: 0; z-index: 1; background: Canvas }
td.words { white-space: normal; overflow-wrap: anywhere }
small { display: block; opacity: .75; overflow-wrap: anywhere }
pre { white-space: pre-wrap; background: #8882; padding: .6rem; font-size: .85em }
.passed { color: light-dark(#116329, #56d364) } .known { color: light-dark(#7d4e00, #e3b341) }
.failed { color: light-dark(#b3101e, #ff7b72); font-weight: 600 } .skipped { opacity: .6 }
@media (max-width: 44rem) {
  :root { font-size: 13px } th, td { padding: .3rem .25rem }
  .matrix tr { display: grid; grid-template-columns: repeat(var(--columns), minmax(0, 1fr)); font-size: .9rem }
  .matrix tr > :first-child { grid-column: 1 / -1; border: 0; font-size: 1rem }
  .matrix thead { position: sticky; top: 0; z-index: 1 } .matrix thead th { white-space: normal }
  .matrix thead th:first-child { display: none }
}
</style>"""


def as_html(report: Report) -> str:
    clients = [
        f'<td class="level">{name}</td><td>{_text(way["direct"])}</td><td class="words">{_text(way["bridged"])}</td>'
        for name, way in report.compatibility.items()
    ]
    items = [
        f"<td>{_text(item.title)}<small>{_text(item.note)}</small></td><td>{item.state}</td>"
        for item in checklist(report)
    ]
    findings = [_finding(*failure) for failure in failures(report)]
    cases = _table(["case", "level", *report.greetings], _matrix_rows(report))
    return "\n".join(
        [
            _HEAD,
            f"<title>erabridge check: {_text(report.server)}</title>",
            f"<h1>{_text(report.server)}</h1><p>Over {report.transport}: {summary(report)}.</p>",
            f"<h2>Compatibility</h2>{_table(['client', 'direct', 'through erabridge'], clients)}",
            *(["<h2>Failures</h2>", *findings] if findings else []),
            f'<h2>Cases</h2><div class="matrix" style="--columns: {len(report.greetings) + 1}">{cases}</div>',
            f"<h2>Migration checklist</h2>{_table(['item', 'state'], items)}</html>",
        ]
    )


def _text(words: str) -> str:
    return escape(inert(words))


def _table(header: Iterable[str], rows: Iterable[str]) -> str:
    cells = "".join(f"<th>{_text(cell)}</th>" for cell in header)
    return f"<table><thead><tr>{cells}</tr></thead>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _matrix_rows(report: Report) -> Iterator[str]:
    for group, cases in groupby(matrix(report).items(), lambda row: row[0].group):
        yield f'<th colspan="{len(report.greetings) + 2}">{group}</th>'
        for case, row in cases:
            newest = next(iter(row.values()))
            is_skipped = all(result.status == "skipped" for result in row.values())
            words = case.requirement + (f" Skipped, since {newest.detail}." if is_skipped else "")
            name = f'<td><a href="{case.source(newest.revision)}">{case.id}</a><small>{_text(words)}</small></td>'
            cells = "".join(_cell(row.get(revision)) for revision in report.greetings)
            yield f'{name}<td class="level">{case.level}</td>{cells}'


def _cell(result: Result | None) -> str:
    if result is None:
        return "<td></td>"
    word = f'<a href="#{result.case.id}-{result.revision}">failed</a>' if result.status == "failed" else result.status
    return f'<td class="{result.status}" title="{_text(result.detail)}">{word}</td>'


def _finding(result: Result, revisions: list[str]) -> str:
    case = result.case
    anchors = "".join(f'<span id="{case.id}-{revision}"></span>' for revision in revisions)
    exchange = f"<pre>{'<br>'.join(map(_text, result.exchange))}</pre>" if result.exchange else ""
    return (
        f"<h3>{anchors}{case.level}: {case.id}</h3>"
        f"<p>{_text(case.requirement)} But in {', '.join(revisions)}, {_text(result.detail)}.</p>{exchange}"
        f'<p><b>Fix:</b> {_text(case.fix)} <a href="{case.source(result.revision)}">Specification</a></p>'
    )
