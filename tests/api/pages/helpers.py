"""Playground interaction helpers, and a reverse proxy that adds a path prefix."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect

TEXT_NEEDING_ESCAPES = '<img src=x onerror="document.title=1"> it\'s $(echo `no`) \\ é'


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def submit_decision(page, key=None):
    with page.expect_response(lambda response: "systemone" in response.url, timeout=60_000) as response_info:
        page.keyboard.press(key) if key else click_button(page, "Decide")
    expect(page.locator("#status")).to_have_text("Done" if response_info.value.ok else "Failed")
    return response_info.value.json()


def copy_and_run_snippet(page, language, directory, **environment):
    page.get_by_label(language, exact=True).check()
    click_button(page, "Copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")
    command = ["sh" if language == "curl" else sys.executable, "-c", code]
    result = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, check=True)
    return json.loads(result.stdout)["answers"]


def attach_file(page, name, content):
    page.locator("#files").set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


@contextmanager
def run_prefix_proxy(server, prefix):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: self.headers.get(name, "x") for name in ("Content-Type", "Authorization")}
            path = self.path.removeprefix(prefix) if self.path.startswith(prefix) else "/outside"
            response = server.client.request(self.command, path, content=content, headers=headers)
            self.send_response(response.status_code)
            for name in ("Content-Type", "Location"):
                if name in response.headers:
                    self.send_header(name, response.headers[name])
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}{prefix}/"
        finally:
            listener.shutdown()
