"""`make lab` on a copy of the pages, in a real browser. `make test-lab` runs these."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.lab
ROOT = Path(__file__).parent.parent
PATIENCE = 300  # Seconds that any one step may take. Each ends as soon as its condition holds.
LOCAL = [
    "--no-browser",
    "--ip=127.0.0.1",
    # Or the server could ask other hosts for updates and extensions.
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
FOLDERS = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
NEWS_SETTINGS = (
    "JUPYTER_CONFIG_DIR/lab/user-settings/"
    "@jupyterlab/apputils-extension/notification.jupyterlab-settings"
)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in ("nbs", "results", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns(".*", "out"))
    return folder


def printed_address(server, log):
    """The address that the server tells its user to open, once it listens there."""
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"(http://127\.0\.0\.1:(\d+)/\S+)\n", log.read_text()):
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", found[2])):
                return found[1]
        with suppress(subprocess.TimeoutExpired):
            server.wait(timeout=0.2)
    pytest.fail(f"JupyterLab did not start:\n{log.read_text()}")


@pytest.fixture(scope="module")
def address(clone, tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    (settings := home / NEWS_SETTINGS).parent.mkdir(parents=True)
    settings.write_text('{"fetchNews": "false"}')  # Or a question about it covers the page.
    environment = os.environ | {name: str(home / name) for name in FOLDERS}
    command = [sys.executable, "-m", "tools.lab", *LOCAL]
    with (log := home / "log").open("w") as file:
        server = subprocess.Popen(command, cwd=clone, env=environment, stdout=file, stderr=file)
    try:
        yield printed_address(server, log)
    finally:
        server.terminate()
        server.wait(PATIENCE)


@pytest.fixture
def page(browser):
    expect.set_options(timeout=1000 * PATIENCE)
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        page.set_default_timeout(1000 * PATIENCE)
        yield page
    expect.set_options(timeout=None)


def front(page):
    return page.locator("#jp-main-dock-panel .jp-Document:visible")


def heading(page, text):
    return front(page).locator("h1, h2, h3").filter(has_text=re.compile(f"^{text}¶$"))


def is_prose(cell):
    outputs = [output.get("data", {}) for output in cell.get("outputs", ())]
    return cell["cell_type"] == "markdown" or any("text/markdown" in each for each in outputs)


def read(page, address, path):
    """Open a notebook with no other tab, and give its prose. JupyterLab draws it cell by cell."""
    page.goto(f"{address}&reset")
    drawn = page.locator(".jp-RenderedMarkdown:not(:empty)")
    expected = sum(map(is_prose, json.loads(path.read_text())["cells"]))
    expect(front(page).locator(".jp-Cell").filter(has=drawn)).to_have_count(expected)
    return "\n".join(drawn.all_text_contents())


def follow(page, text):
    """Click the first link with this text, once JupyterLab has resolved it."""
    link = front(page).locator(".jp-RenderedMarkdown a").filter(has_text=re.compile(f"^{text}$"))
    expect(link.first).to_have_attribute("href", re.compile("^#|/files/"))
    link.first.click()


def tab(page, name):
    return page.locator("#jp-main-dock-panel .lm-TabBar-tab").filter(has_text=name)


def save(page, name):
    """Save as the autosave would, once JupyterLab has noted its kernel in the notebook."""
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    expect(tab(page, name)).to_contain_class("jp-mod-dirty")
    with page.expect_response(lambda r: r.request.method == "PUT" and name in r.url) as saved:
        front(page).get_by_title(re.compile("^Save and create checkpoint")).first.click()
    assert saved.value.ok


def test_the_walkthrough_opens_first_links_a_heading_and_saves_unchanged(page, address, clone):
    path = clone / "nbs/walkthrough.ipynb"
    stored, written = path.read_bytes(), path.stat().st_mtime_ns
    text = read(page, address, path)
    assert "A Simplex Witness Certificate" in text and "(Kingma and Welling, 2014)" in text
    assert "@" not in text

    expect(heading(page, "Turn the dials")).not_to_be_in_viewport()
    follow(page, "change them")
    expect(heading(page, "Turn the dials")).to_be_in_viewport()

    save(page, path.name)
    assert path.stat().st_mtime_ns != written and path.read_bytes() == stored


def test_the_verdicts_lead_to_a_heading_and_to_a_record(page, address, clone):
    verdicts = address.replace("walkthrough", "results/verdicts")
    text = read(page, verdicts, clone / "nbs/results/verdicts.ipynb")
    assert "Numbers agree" in text and "@" not in text

    follow(page, "Both readings")
    expect(heading(page, "The Fashion-MNIST teacher")).to_be_in_viewport()

    tab(page, "verdicts.ipynb").click()
    follow(page, "the runs")
    follow(page, "0")  # The first seed's record.
    expect(front(page).locator(".jp-RenderedJSON")).to_contain_text("data_fingerprint")


def test_a_page_of_the_reference_opens_rendered(page, address):
    page.goto(address.replace("walkthrough.ipynb", "reference/guard.md") + "&reset")
    expect(heading(page, "Guard API")).to_be_visible()
