"""The built site, in a real browser. `make test-site` builds it and runs these."""

import json
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urldefrag, urlsplit

import pytest
from playwright.sync_api import expect

from rst_nb.reproduce import SECTIONS

pytestmark = pytest.mark.site
ROOT = Path(__file__).parent.parent
SOURCES = [path for path in ROOT.glob("nbs/**/*") if path.suffix in (".ipynb", ".md")]
PAGES = sorted(
    path.relative_to(ROOT / "nbs").with_suffix(".html").as_posix()
    for path in SOURCES
    if not {".ipynb_checkpoints", "out"} & set(path.relative_to(ROOT).parts)
)
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
PATIENCE = 120_000  # Milliseconds, for a slow machine.
# Mathematics that Quarto did not take for mathematics stays in the prose, with its dollar signs.
INSPECT = r"""() => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    const prose = document.querySelector("main").cloneNode(true);
    const audits = 'div[style^="max-width"]';  // An audit's report quotes its user's labels.
    prose.querySelectorAll(`pre, code, script, style, .math, ${audits}`).forEach((n) => n.remove());
    const formulas = all(".math").filter((m) => !m.querySelector(".katex"));
    const refused = all('.katex-error, .katex [style*="rgb(204, 0, 0)"]');
    return {
        links: all("a[href]").map((a) => a.href),
        ids: all("[id]").map((node) => node.id),
        images: all("img").filter((image) => !image.naturalWidth).map((image) => image.src),
        undescribed: all("img").filter((image) => !image.alt.trim()).map((image) => image.src),
        formulas: [...formulas, ...refused].map((node) => node.textContent)
            .concat(prose.textContent.match(/\$[^$\n]+\$|\\[a-zA-Z]{2,}/g) ?? []),
    };
}"""
# A font starts to load only when the layout needs it.
LAY_OUT = """async () => {
    document.querySelectorAll("details").forEach((details) => (details.open = true));
    const page = document.documentElement;
    page.getBoundingClientRect();
    await document.fonts.ready;
    const right = (node) => node.getBoundingClientRect().right;
    const sticksOut = (table, box) =>
        box && (right(table) > right(box) + 1 || sticksOut(table, box.parentElement));
    const isCut = (t) => t.scrollWidth > t.clientWidth + 1 || sticksOut(t, t.parentElement);
    return {
        excess: page.scrollWidth - page.clientWidth,
        cut: [...document.querySelectorAll("main table")].filter(isCut)
            .map((table) => table.rows[0].innerText.trim()),
    };
}"""


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    """The address of `folder`, one level down as on a project's pages."""
    handler = partial(Quiet, directory=folder.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{folder.name}/"
        finally:
            server.shutdown()


@contextmanager
def visit(browser, folder=ROOT / "_site"):
    """The address of `folder`, and a new tab on a laptop."""
    with served(folder) as base, browser.new_page(viewport=LAPTOP) as page:
        page.set_default_timeout(PATIENCE)
        yield base, page


def faults(browser, folder, names):
    """All that is wrong with these pages, as (page, kind, what)."""
    found, seen = set(), {}
    with visit(browser, folder) as (base, page):
        page.on("request", lambda r: r.url.startswith(base) or found.add((name, "request", r.url)))
        page.on("response", lambda r: r.status < 400 or found.add((name, "file", r.url)))
        page.on("pageerror", lambda error: found.add((name, "script", error.message)))
        for name in names:
            page.set_viewport_size(LAPTOP)
            page.goto(base + name)
            seen[name] = page.evaluate(INSPECT)
            found.update((name, "cut table", header) for header in page.evaluate(LAY_OUT)["cut"])
            page.set_viewport_size(PHONE)
            if excess := page.evaluate(LAY_OUT)["excess"]:
                found.add((name, "too wide", f"by {excess} pixels"))
    for name, content in seen.items():
        found |= {(name, "image", url.removeprefix(base)) for url in content["images"]}
        found |= {(name, "no alt text", url[:200]) for url in content["undescribed"]}
        found |= {(name, "formula", text) for text in content["formulas"]}
        for link in content["links"]:
            target, anchor = map(unquote, urldefrag(link.removeprefix(base)))
            there = (folder / target).exists() and not target.endswith((".ipynb", ".md"))
            anchored = not anchor or anchor in seen.get(target or "index.html", {}).get("ids", ())
            if not (link.startswith("https://") or (there and anchored)):
                found.add((name, "link", link.removeprefix(base)))
    return found


def test_no_page_has_a_fault(browser):
    assert len(PAGES) > 60
    found = faults(browser, ROOT / "_site", PAGES)
    assert not found, "\n".join(map(str, sorted(found)))


def test_each_kind_of_fault_is_found(browser, tmp_path):
    (tmp_path / "bad.html").write_text(
        '<main><a href="gone.html">a</a><a href="#nowhere">b</a><img src="gone.png">'
        '<span class="math">x^2</span> $y$ <script src="/elsewhere.js"></script>'
        '<script>throw Error("broken")</script></main>'
    )
    found = {
        (kind, what.rpartition("/")[2]) for _, kind, what in faults(browser, tmp_path, ["bad.html"])
    }
    assert found == {
        *(("link", "gone.html"), ("link", "bad.html#nowhere")),
        *(("file", "gone.png"), ("image", "gone.png"), ("formula", "x^2"), ("formula", "$y$")),
        *(("request", "elsewhere.js"), ("file", "elsewhere.js"), ("script", "broken")),
        ("no alt text", "gone.png"),
    }


WIDE_TABLE = '<table style="min-width: 700px"><tr><td>wide</td></tr></table>'
SCROLLING = '<div style="max-width: {}px; overflow: auto">{}</div>'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('<p style="width: 390px">fits</p>', set()),
        ('<p style="width: 391px">wide</p>', {("too wide", "by 1 pixels")}),
        (WIDE_TABLE, {("too wide", "by 310 pixels")}),
        (SCROLLING.format(700, WIDE_TABLE), set()),
        (SCROLLING.format(690, WIDE_TABLE), {("cut table", "wide")}),
        (f"<details>{SCROLLING.format(690, WIDE_TABLE)}</details>", {("cut table", "wide")}),
        (
            '<table style="display: block; width: 9px; overflow: auto"><td>narrow</td></table>',
            {("cut table", "narrow")},
        ),
    ],
)
def test_a_wide_page_and_a_cut_table_are_found(browser, tmp_path, body, expected):
    (tmp_path / "page.html").write_text(f'<!doctype html><body style="margin: 0"><main>{body}')
    assert {fault[1:] for fault in faults(browser, tmp_path, ["page.html"])} == expected


def test_every_page_is_in_the_sidebar_and_search_finds_one(browser):
    with visit(browser) as (base, page):
        page.goto(base + "paper/theory_checks.html")
        assert page.locator(".katex").count() > 50
        listed = page.eval_on_selector_all("#quarto-sidebar a[href]", "a => a.map(a => a.href)")
        named = {f"{link}index.html" if link.endswith("/") else link for link in listed}
        assert set(PAGES) <= {link.removeprefix(base) for link in named}
        page.locator("#quarto-search input").fill("Helmert")
        expect(page.locator(".aa-Panel")).to_contain_text("Theory checks", timeout=PATIENCE)


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("audit", {"reference/audit.html", "guides/audit.html"}),
        ("fit", {"reference/training.html", "guides/train.html"}),
        ("Witness", {"reference/certificate.html", "guides/own_loop.html"}),
        ("InformationGuard", {"reference/guard.html", "guides/guard.html"}),
    ],
)
def test_a_search_for_a_name_leads_to_its_reference_or_guide(browser, query, wanted):
    with visit(browser) as (base, page):
        page.goto(base)
        page.locator("#quarto-search input").fill(query)
        hits = page.locator(".search-result-doc a.search-result-link")
        hits.first.wait_for()
        links = hits.evaluate_all("links => links.map((link) => link.href)")
    first = [urlsplit(link.removeprefix(base)).path for link in links[:3]]
    assert wanted & set(first), first


def test_all_but_the_runs_and_the_source_is_searched():
    index = json.loads((ROOT / "_site/search.json").read_text(encoding="utf-8"))
    searched = {urldefrag(entry["href"]).url for entry in index}
    manual = {page for page in PAGES if not page.startswith("library/")}
    assert searched == manual - {"results/runs.html"}


@pytest.mark.parametrize("section", SECTIONS)
def test_a_section_shows_its_first_figure_on_the_first_screen(browser, section):
    with visit(browser) as (base, page):
        page.goto(f"{base}paper/{section}.html")
        box = page.locator("main img").first.bounding_box()
        assert box["height"] > 150 and box["y"] + box["height"] <= LAPTOP["height"]
        assert box["width"] <= page.locator("main").bounding_box()["width"]
