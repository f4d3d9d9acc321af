"""The status page in a real Chromium. Screenshots are left in each test's folder."""

import os
import shutil

import pytest

from support.lab import eventually, free_port, in_threads, together
from support.network import need
from support.raw import Raw
from tracker import Tracker
from worker import bootstrap

webdriver = pytest.importorskip("selenium.webdriver")
_QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


class Page:
    def __init__(self, driver, folder):
        self.driver, self._folder = driver, folder

    def log_in(self, token):
        field = self.driver.find_element("id", "token")
        field.send_keys(token, "\n")

    def texts(self, selector):
        return self.driver.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def shows(self, selector, words):
        return eventually(lambda: words in " ".join(self.texts(selector)), f"{words!r} in {selector}")

    def shoot(self, name):
        for scheme in ("light", "dark"):
            self.driver.execute_cdp_cmd(
                "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
            )
            self.driver.save_screenshot(self._folder / f"{name}-{scheme}.png")


@pytest.fixture
def page(tmp_path):
    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in [
        *_QUIET.split(),
        "no-proxy-server",
        "window-size=1200,900",
        *(["no-sandbox"] if os.geteuid() == 0 else []),
    ]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Page(driver, tmp_path)


@pytest.fixture
def serve(page):
    started = []

    def start(size, **options):
        port = free_port()
        started.append(
            Tracker(size, host="127.0.0.1", http_port=port, token="s3cret", on_log=id, linger="forever", **options)
        )
        started[0].run()
        started[0].wait_until_ready()
        page.driver.get(f"http://127.0.0.1:{port}/")
        return started[0]

    yield start
    started[0]._stop("by the test", hurry=True)


def test_the_page_answers_what_the_job_is_waiting_for(page, serve):
    tracker = serve(32, job="llm-7b", hosts="gpu[1-4]")
    page.log_in("wrong")
    page.shows("[role=alert]:not([hidden])", "not this tracker's token")
    page.log_in("s3cret")

    def join(task):
        return bootstrap(**tracker.worker_args(), task_id=task, advertise=f"gpu{task // 8 + 1}")

    joining = in_threads(24, join)
    page.shows("#headline", "Waiting for 8 more workers")
    assert page.texts("#missing li") == ["host gpu4"]
    page.shoot("forming")

    groups = [future.result(60) for future in joining + in_threads(8, lambda n: join(24 + n))]
    for step in range(12):
        groups[0]._link.outbox.put(f"step {100 * step}", 1, f'{{"loss": {2.9 / (step + 1):.3f}}}')
    groups[0]._link.outbox.flush()
    groups[21]._link.outbox.put("shard 21 is slow to read; retrying", 2, "")
    in_threads(31, lambda n: groups[n + (n >= 21)].barrier("checkpoint"))
    page.shows("#headline", "Waiting for rank 21 on gpu3: barrier 'checkpoint'")
    page.shows("#log", "slow to read")
    assert (page.texts("#hosts .late"), len(page.texts("#hosts .waiting"))) == (["21"], 31)
    page.shoot("straggler")
    signs = "return ['late', 'waiting'].map(s => getComputedStyle(document.querySelector('.' + s), '::before').content)"
    assert len(set(page.driver.execute_script(signs))) == 2

    page.driver.find_element("css selector", "#hosts .late").click()
    eventually(lambda: len(page.texts("#log div")) == 1)
    markup = "<img src=x onerror=\"document.title='run'\">"
    groups[21]._link.outbox.put(markup, 1, "")
    with pytest.raises(OSError, match="img"), groups[21]:
        raise OSError(markup)
    page.shows("#headline", "Rank 21 on gpu3 failed first")
    assert (
        page.shows("#failure-text", "Traceback") and page.shows("#failure-text", markup) and page.shows("#log", markup)
    )
    assert page.texts("img") == []
    page.shoot("failed")
    loaded = page.driver.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(name.startswith(page.driver.current_url) for name in loaded)
    together(groups, lambda group: group.close())
    tracker.stop()
    page.shows("#offline", "does not answer")


def test_at_ten_thousand_ranks_only_what_changed_is_drawn_again(page, serve):
    tracker = serve(10_000, resume_timeout=600)
    page.log_in("s3cret")
    launchers = [Raw(tracker).join(role="LAUNCHER", seats=50, machine=f"node{n}", task_id=str(n)) for n in range(200)]
    eventually(lambda: len(page.texts("#hosts .running")) == 10_000)
    page.shoot("large")
    page.driver.execute_script("document.querySelector('.seat.running:not(li *)').id = 'first'")
    launchers[-1].send(exit={"seat": 49})
    page.shows("#hosts .finished", "9999")
    assert page.texts("#first") == ["0"]


def test_a_stall_shows_with_its_rank_and_line(page, serve, lab):
    arguments = serve(3, hang_warn=2).worker_args()
    page.log_in("s3cret")
    code = """import os, time
def load(): time.sleep(600)  # <b>
load() if os.environ["RANK"] == "1" else time.sleep(600)"""
    command = "run", "-n", 3, "--address", arguments["address"], "python", lab.plain(code)
    lab.tracker(*command, env={"TRACKER_TOKEN": "s3cret"})
    page.shows("#headline", "Stalled by rank 1 on")
    assert page.shows("#stall-text", "train.py:2 in load") and page.shows("#stall-text", "<b>")
    assert page.texts("#hosts .late") == ["1"]
    page.shoot("stalled")
