import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def open_page(url, width=1400, height=1000, **options):
    """The page in Chromium, with its console errors and the addresses that it asked for."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        local_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[local_only])
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        errors = []
        requests = []
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url, timeout=120_000)
        yield page, errors, requests
        browser.close()
