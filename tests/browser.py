"""Headless Chromium, for pages on this machine."""

import json
import os
import shutil
import subprocess
import tempfile

import pytest

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr --dump-dom "
    "--allow-file-access-from-files"
)


def visit(url):
    """The page's DOM once its scripts have run, and the lines of its console."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not program:
        pytest.skip("needs Chromium: apt-get install chromium")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}", "--virtual-time-budget=5000"]
        # It refuses to start as root with its sandbox on.
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        # It makes a socket in the temporary folder, whose path must be short.
        environment = os.environ | {"TMPDIR": "/tmp"}
        done = subprocess.run(
            [program, *flags, url], env=environment, capture_output=True, text=True, timeout=120
        )
    assert done.returncode == 0, done.stderr
    return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


def measure(file, expression, widths, before_reload=""):
    """A JavaScript expression's value at each width, where `page` is the file's document.

    With `before_reload`, that statement is run on each page first, and the page is loaded again.
    """
    frames = "".join(f'<iframe width="{width}" src="{file.name}"></iframe>' for width in widths)
    frame = file.with_name("frames.html")
    frame.write_text(f"""<meta charset="utf-8">{frames}<script>onload = async () => {{
        const frames = [...document.querySelectorAll("iframe")];
        for (const frame of {"frames" if before_reload else "[]"}) {{
            const page = frame.contentDocument;
            {before_reload};
            await new Promise((done) => {{ frame.onload = done; page.location.reload(); }});
        }}
        const pages = frames.map((frame) => frame.contentDocument);
        document.body.textContent = JSON.stringify(pages.map((page) => {expression}));
    }}</script>""")
    return json.loads(visit(frame.as_uri())[0].partition("<body>")[2].partition("</body>")[0])
