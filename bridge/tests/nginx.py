"""A real nginx for a test, with the configuration that a page of the manual shows."""

import re
import tempfile
from pathlib import Path

import outside

_FRAME = """
daemon off;
master_process off;
user root;  # Only root heeds this, and the default group may not exist.
pid nginx.pid;
error_log stderr error;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    {configuration}
}}
"""


def shown_in(page, replacements):
    """The first `nginx` block of a page under docs/, with the test's own addresses in place of the page's."""
    [configuration, *_] = re.findall(r"```nginx\n(.*?)```", (outside.ROOT / "docs" / page).read_text("utf-8"), re.S)
    assert all(shown in configuration for shown in replacements)
    return re.sub("|".join(map(re.escape, replacements)), lambda found: replacements[found[0]], configuration)


async def start(lab, configuration, port):
    """Run nginx until the test ends. `configuration` has `server` and `upstream` blocks, and listens on `port`."""
    folder = Path(tempfile.mkdtemp(prefix="nginx-", dir=lab.folder))
    (folder / "nginx.conf").write_text(_FRAME.format(configuration=configuration))
    return await lab.process(outside.program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr", port=port)
