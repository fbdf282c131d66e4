"""A browser whose user agrees to everything: it follows redirects, and submits any form as Ada."""

import re
import sys
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener


def visit(url):
    """The address at which it ends up."""
    browser = build_opener(HTTPCookieProcessor(), ProxyHandler({}))
    page = browser.open(url)
    while form := re.search(
        r'<form[^>]*action="([^"]+)".*?name="prompt" value="(\w+)"', page.read().decode(), re.DOTALL
    ):
        page = browser.open(form[1], urlencode({"prompt": form[2], "login": "ada", "password": "any"}).encode())
    return page.url


if __name__ == "__main__":
    print("a browser's chatter")
    visit(sys.argv[1])
