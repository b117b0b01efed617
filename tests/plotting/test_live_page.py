"""A page that is open while its file is written, in a real browser."""

import functools
import http.server
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
from page_parts import card, drag, ends_of, ranking, run_button, table
from playwright.sync_api import expect
from sweep_parts import report, train, write_log

from stoker import Engine, Events, sinks
from stoker.extensions import LogReport
from stoker.media import Text


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(tmp_path):
    """Starts a static server of the test's folder, and gives its address."""
    servers = []

    def started():
        handler = functools.partial(QuietHandler, directory=tmp_path)
        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.05]).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield started
    for server in servers:
        server.shutdown()
        server.server_close()


def paused_at(out, *iterations):
    """Each call of `run` goes on to the next of these iterations."""
    trainer = Engine(lambda i: {"loss": i, "other": -i, "note": Text(f"at {i}")}, out=out)
    trainer.extend(LogReport(trigger=(10, "iteration"), to=sinks.HTML()))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=list(iterations)), trainer.interrupt)
    return trainer


@pytest.mark.parametrize("is_served", [False, True])
def test_the_sinks_page_takes_in_rows_and_keeps_the_view(is_served, tmp_path, serve, open_page):
    trainer = paused_at(tmp_path, 111, 151)
    trainer.run(range(200))
    page = open_page(f"{serve()}/report.html" if is_served else tmp_path / "report.html")
    expect(page.locator("header")).to_contain_text("running")
    expect(page.locator("#age")).to_contain_text("updated")
    panel = card(page, "loss")
    drag(panel, 0.2, 0.5)
    panel.get_by_text("Log scale").click()
    card(page, "note").get_by_role("slider").fill("1")
    card(page, "other").get_by_role("button", name="other").click()
    page.get_by_label("Filter keys").press_sequentially("o")

    def check_view():
        assert ends_of(panel) == [24.5, 54.5]
        expect(panel.get_by_text("Log scale")).to_have_attribute("aria-pressed", "true")
        expect(card(page, "other").locator(".key")).to_have_attribute("aria-pressed", "false")
        expect(card(page, "note").locator("pre")).to_have_text("at 19")
        expect(page.get_by_label("Filter keys")).to_have_value("o")

    trainer.run(range(200))
    expect(page.locator("#runs")).to_contain_text("iteration 150")
    expect(page.get_by_label("Filter keys")).to_be_focused()
    check_view()
    page.reload()
    check_view()
    trainer.run(range(200))
    expect(page.locator("#status")).to_have_text("finished")
    panel.get_by_text("Reset zoom").click()
    assert ends_of(panel) == [4.5, 194.5]
    assert page.evaluate("history.length") == 2  # A blank tab, and this page.


def test_a_copy_works_alone_and_a_run_without_a_word_goes_silent(tmp_path, open_page):
    paused_at(tmp_path / "run", 21).run(range(30))
    copy = shutil.copyfile(tmp_path / "run/report.html", tmp_path / "copy.html")
    shutil.rmtree(tmp_path / "run")
    page = open_page(copy)
    assert ends_of(card(page, "loss")) == [4.5, 14.5]
    page.clock.set_system_time(time.time() + 7300)
    expect(page.locator("#status")).to_have_text("silent")
    expect(page.locator("#age")).to_have_text("updated 2 h ago")


def test_another_site_cannot_read_the_page_through_a_frame(tmp_path, serve, browser):
    paused_at(tmp_path, 21).run(range(30))
    own, other = serve(), serve()
    (tmp_path / "site.html").write_text(
        f"<script>heard = []; onmessage = ({{ data }}) => heard.push(data)</script>"
        f'<iframe name="stoker 0" src="{own}/report.html"></iframe>'
    )
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{own}/site.html")
        page.wait_for_function("heard.length")
        page.goto(f"{other}/site.html")
        page.wait_for_timeout(500)
        assert page.evaluate("heard") == []


def test_watch_follows_runs_that_grow_and_come(tmp_path, open_page):
    runs, path = tmp_path / "runs", tmp_path / "page.html"
    (runs / "queued").mkdir(parents=True)
    for name, loss in {"a": 2, "b": 3}.items():
        write_log(runs / name, [{"loss": loss}])
    command = [sys.executable, "-m", "stoker", "report", runs, "-o", path, "--watch"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watcher:
        try:
            assert "Ctrl-C ends it" in watcher.stdout.readline()
            page = open_page(path)
            run_button(page, "b").click()
            write_log(runs / "b", [{"loss": 3}, {"loss": 1}])
            train(runs / "queued", [{"loss": 1.5}])
            expect(page.locator("#status")).to_have_text("1 finished")
            assert ranking(page, "run") == ["b", "queued", "a"]
            assert [row[:2] for row in table(card(page, "loss"))] == [["b: loss", "1.000"]]
        finally:
            watcher.send_signal(signal.SIGINT)
        assert watcher.communicate()[1] == f"stoker: there is no log in {runs / 'queued'}.\n"
    assert watcher.returncode == 130


def test_a_page_that_was_written_once_says_so_and_asks_for_nothing(tmp_path, open_page):
    train(tmp_path, [{"loss": 1}])
    page = open_page(report(tmp_path / "r.html", tmp_path))
    requests = []
    page.clock.install()
    page.reload()
    page.on("request", lambda request: requests.append(request.url))
    page.clock.run_for(125_000)
    expect(page.locator("#age")).to_have_text("written 2 min ago")
    assert requests == []
