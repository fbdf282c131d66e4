"""What the reports share, and a report as JSON and as JUnit XML."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

from erabridge_compat.check.case import Case
from erabridge_compat.check.cases import CASES
from erabridge_compat.check.checklist import checklist
from erabridge_compat.check.runner import Report, Result
from erabridge_compat.protocol import Json

FORMAT = 1

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def inert(text: str) -> str:
    """A server's words, without control codes."""
    return _CONTROL.sub(lambda control: ascii(control[0])[1:-1], text)


def matrix(report: Report) -> dict[Case, dict[str, Result]]:
    rows: dict[Case, dict[str, Result]] = {case: {} for case in CASES}
    for result in report.results:
        rows[result.case][result.revision] = result
    return {case: row for case, row in rows.items() if row}


def failures(report: Report) -> Iterable[tuple[Result, list[str]]]:
    """Each failure once, with the revisions in which it is the same. The MUSTs come first."""
    for _, row in sorted(matrix(report).items(), key=lambda entry: entry[0].level):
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
        "ok": report.is_complete and not report.has_failed,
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
