"""The status page: one self-contained document with no script."""

from html import escape
from itertools import cycle
from typing import Any

from erabridge.fleet import tables
from erabridge_adapters.revisions import BY_NAME

_NEWEST_FIRST = sorted(BY_NAME, reverse=True)
_COLOURS = dict(zip(_NEWEST_FIRST, cycle(("#2a9d8f", "#e9b949", "#f08a4b", "#d1495b", "#8e6c8a"))))
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 72rem; margin: 0 auto; padding: 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .45rem .8rem .45rem 0 }
td { white-space: pre-line; overflow-wrap: anywhere; max-width: 24rem; min-width: 6.5rem }
tr { border-bottom: 1px solid #8884 }
td[data-heading=Current], td[data-heading=Next] { min-width: 13rem }
td:first-child { font-weight: 600 }
.bad { color: #d1343f }
svg { width: 100%; height: 9rem; border-bottom: 1px solid #8888 }
.axis { display: flex; justify-content: space-between; opacity: .7; font-size: .85rem }
.key { display: inline-block; margin-right: 1.2rem }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .35em }
@media (max-width: 62rem) {
  thead, td:empty { display: none }
  tr, td { display: block; max-width: none } tr { padding: .5rem 0 } td { padding: .1rem 0 }
  td + td::before { content: attr(data-heading) ": "; opacity: .6 }
}
"""


def page_of(status: Any) -> str:
    clients = tables.legacy_clients(status)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="5"><title>erabridge</title><style>{_STYLE}</style>
<h1>erabridge</h1><p>{escape(tables.replicas(status))}</p>
{_table(tables.servers(status))}
<h2>Requests by client revision</h2>{_chart(status)}
<h2>Clients that still need the legacy era</h2>
{_table(clients) if clients[1:] else "<p>None since the bridge started.</p>"}
</html>"""


def _table(rows: tables.Rows) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in rows[0])
    body = "".join(f"<tr>{''.join(map(_cell, rows[0], row))}</tr>" for row in rows[1:])
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _cell(heading: str, words: str) -> str:
    is_bad = heading in ("Current", "Next", "Rollout") and words.startswith(
        ("down", "failing", "rolled back", "waiting")
    )
    return f'<td data-heading="{heading}"{" class=bad" * is_bad}>{escape(words)}</td>'


def _chart(status: Any) -> str:
    minutes = [minute["requests"] for minute in status["traffic"]]
    peak, bars = max(1, *(sum(counts.values()) for counts in minutes)), []
    for place, counts in enumerate(minutes):
        top = 100.0
        for revision, count in sorted(counts.items()):
            top -= (height := 100 * count / peak)
            shape = f'x="{place}" y="{top:.2f}" width=".85" height="{height:.2f}" fill="{_COLOURS[revision]}"'
            bars.append(f"<rect {shape}><title>{revision}: {count}</title></rect>")
    keys = "".join(
        f'<span class="key"><i style="background:{_COLOURS[revision]}"></i>{revision}: {count:,}</span>'
        for revision, count in tables.traffic(status).items()
    )
    return (
        f'<svg viewBox="0 0 {len(minutes)} 100" preserveAspectRatio="none" role="img">{"".join(bars)}</svg>'
        f'<div class="axis"><span>an hour ago</span><span>peak {peak:,} a minute</span><span>now</span></div>'
        f"<p>{keys or 'No requests in the last hour.'}</p>"
    )
