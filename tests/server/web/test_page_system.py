"""The status page in a real Chromium. Screenshots are left in each test's folder."""

import contextlib
import ctypes
import os
import re
import signal
from urllib.parse import urlsplit

import pytest
import trustme

from support.browser import PHONE, Keys, Page, chromium, webdriver
from support.etcd import Etcd
from support.lab import ROOT, eventually, free_port, in_threads, together
from support.proxy import Proxy
from support.raw import Raw
from tracker import Tracker
from tracker.logs.batch import Sender
from tracker_proto.v1 import tracker_pb2 as pb
from worker import bootstrap

TOKEN = {"TRACKER_TOKEN": "s3cret"}


@pytest.fixture(scope="module")
def driver():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(driver, tmp_path):
    yield (page := Page(driver, tmp_path))
    page.reset()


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

    joining = in_threads(23, join)
    page.shows("#headline", "is waiting for 9 more workers")
    assert page.texts("#missing li") == ["host gpu4", "host gpu3, 1 short"]
    page.shoot("forming")

    groups = [future.result(60) for future in joining + in_threads(9, lambda n: join(23 + n))]
    for step in range(12):
        groups[0]._link.outbox.put(f"step {100 * step}", 1, f'{{"loss": {2.9 / (step + 1):.3f}}}')
    groups[0]._link.outbox.flush()
    groups[21]._link.outbox.put("shard 21 is slow to read; retrying", 2, "")
    in_threads(31, lambda n: groups[n + (n >= 21)].barrier("checkpoint"))
    page.shows("#headline", "is waiting for rank 21 on gpu3")
    page.shows("#detail", "barrier 'checkpoint'")
    page.shows("#log", "slow to read")
    assert (page.texts("#hosts .late"), len(page.texts("#hosts .waiting"))) == (["21"], 31)
    assert page.texts("#legend li") == ["1 late", "31 waiting"]
    page.shoot("late")
    signs = "return ['late', 'waiting'].map(s => getComputedStyle(document.querySelector('.' + s), '::before').content)"
    assert len(set(page.driver.execute_script(signs))) == 2

    for clicked, lines in (("#hosts .late", 1), ("#hosts .late", 13), ("#hosts .late", 1), ("#all-ranks", 13)):
        page.driver.find_element("css selector", clicked).click()
        eventually(lambda lines=lines: len(page.texts("#log div")) == lines)
    markup = "<img src=x onerror=\"document.title='run'\">"
    groups[21]._link.outbox.put(markup, 1, "")
    with pytest.raises(OSError, match="img"), groups[21]:
        raise OSError(markup)
    page.shows("#headline", "has failed, because of rank 21 on gpu3")
    assert (
        page.shows("#failure-text", "Traceback") and page.shows("#failure-text", markup) and page.shows("#log", markup)
    )
    assert page.texts("img") == []
    page.shoot("failed")
    loaded = page.driver.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(name.startswith(page.driver.current_url) for name in loaded)
    together(groups, lambda group: group.close())
    tracker.stop()
    page.shows("#offline", "has exited")
    page.says("failed")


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


def test_the_hosts_table_leads_with_the_host_in_trouble(page, serve):
    tracker = serve(16, resume_timeout=600)
    page.log_in("s3cret")
    launchers = [Raw(tracker).join(role="LAUNCHER", seats=8, machine=f"gpu{n}", task_id=str(n)) for n in (1, 2)]
    page.says("running")
    for launcher, throttled in zip(launchers, ("", "<b>hot</b>"), strict=True):
        gpus = [{"index": n, "memory_used": 60 << 30, "memory_total": 80 << 30, "utilization": 90} for n in range(8)]
        gpus[3] |= {"throttled": throttled}
        disks = [{"mount": "/scratch", "used": 1 << 40, "size": 3 << 40}]
        launcher.send(seen={"vitals": {"memory_used": 9 << 36, "memory_limit": 1 << 40, "gpus": gpus, "disks": disks}})
    eventually(lambda: page.texts("#machines td:first-child") == ["gpu2", "gpu1"])
    assert page.shows("#machines .trouble", "GPU 3: throttled (<b>hot</b>)") and page.shows("td", "576 GiB of 1 TiB")
    page.shoot("machines")


def test_a_note_and_a_stall_show_with_their_lines_and_the_stall_ends_after_a_resume(page, lab):
    flags = "--http-port", free_port(), "--hang-warn", 2, "--state", "journal"
    tracker = lab.serve(3, *flags, env={**TOKEN, "TZ": "JST-9"})
    code = """import os, time
def load(): open("data").read()  # <b>
def wait(): open("gate").read()
while not os.path.exists("begin"): time.sleep(0.05)
for step in range(1, 20): print(f"step {step}/50 loss 2.5", flush=True); time.sleep(0.1)
load() if os.environ["RANK"] == "1" else wait()
while True: print(time.strftime("it is %H:%M"), flush=True); sum(range(10**5)); time.sleep(0.2)"""
    for name in ("data", "gate"):
        os.mkfifo(lab.folder / name)
    command = "run", "-n", 3, "--address-file", lab.address_file, "python", lab.plain(code)
    lab.tracker(*command, env={**TOKEN, "TZ": "JST-9"})
    page.driver.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "America/Denver"})
    page.open(tracker)
    assert page.shows("#headline", "is running, but in a long wait") and page.shows("#detail", "Waiting: ")
    page.shoot("note")
    lab.touch("begin")
    page.shows("#stall-text", "Stalled: rank 1 on")
    assert page.shows("#headline", "is stalled by rank 1 on") and list(figures(page)) == ["Step"]
    page.says("stalled")
    assert page.shows("#stall-text", "train.py:2 in load") and page.shows("#stall-text", "<b>")
    assert page.texts("#hosts .late") == ["1"]
    page.shoot("stalled")
    page.run("getSelection().selectAllChildren(document.getElementById('stall-text').lastChild)")
    page.run("document.querySelector('#events details').open = true")
    selected, shown = page.run("return String(getSelection())"), page.texts("#stall-text")
    eventually(lambda: page.texts("#stall-text") != shown, "the seconds to go on")
    assert page.run("return String(getSelection())") == selected and 'open("data")' in selected

    tracker.kill()
    page.says("unreachable")
    for name in ("data", "gate"):
        (lab.folder / name).write_text("")
    lab.serve(3, *flags, env={**TOKEN, "TZ": "JST-9"})
    page.says("running")
    page.shows("#log", "it is")
    assert not page.driver.find_element("id", "stall").is_displayed()
    eventually(lambda: not page.texts(".timeline title")[-1].startswith("stalled"), "the stall to end")
    assert page.shows(".key", "stalled") and page.shows("#events", "resumed the job")
    assert len(page.texts("#events details[open]")) == 1
    assert page.shows("#zone", "JST (UTC+09:00)")
    eventually(lambda: any(line[:5] == line[-5:] for line in page.texts("#log .info")), "the log in the tracker's zone")


SERVES = "--http-port", 0, "--host", "127.0.0.1"
TRAINS = """
    import itertools, os, time
    rank, is_first = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    for step in itertools.count(1 if is_first else 20):
        time.sleep(0.05)
        if os.path.exists("crash") and is_first and rank == "1":
            raise OSError("shard 7 is damaged")
        if rank == "0":
            print(f"step {step}/20000 loss {'nan' if os.path.exists('nan') else round(9 / step, 3)}", flush=True)
    """


def figures(page):
    return dict(zip(page.texts("#figures dt"), page.texts("#figures dd"), strict=True))


def await_step(page, least):
    eventually(lambda: int(figures(page).get("Step", "0").split()[0].replace(",", "")) >= least, f"step {least}")


def test_a_plain_scripts_progress_its_cost_and_its_warning_show(page, lab):
    job = lab.run_plain(2, TRAINS, "--http-port", 0, "--max-restarts", 1, env=TOKEN)
    page.open(job)
    await_step(page, 60)
    shown = figures(page)
    assert shown["Step"].endswith(" of 20,000") and shown["Rate"].endswith(" steps a second")
    assert "min" in shown["Time left"] and page.run("return document.getElementById('share').value") > 0
    lab.touch("crash")
    page.shows(".rate .failure", "failure at")
    page.shows(".key", "repeated")
    assert page.shows(".key", "training") and page.shows("#costs", "% of the time") and page.shows("#costs", "(1 time)")
    assert page.box(".rate path")["width"] > page.box(".rate")["width"] / 4
    page.shows("#headline", "is running, after a failure of rank 1 on")
    assert page.shows("#detail", "shard 7 is damaged")

    lab.touch("nan")
    page.shows("#headline", "is running, with 1 warning (nan), after a failure")
    assert page.shows("#detail", "loss is nan")
    page.shoot("warning")
    lab.tracker("stop").ends()
    page.says("stopped")
    assert page.shows("#detail", "loss is nan") and list(figures(page)) == ["Step"]


def test_a_straggler_heads_the_page_with_its_line_for_as_long_as_it_is_one(page, lab):
    code = """
        def load(is_slow):
            time.sleep(0.2 if is_slow else 0.02)
        with bootstrap() as group:
            for step in range(1, 10**6):
                load(group.rank == 2 and not os.path.exists("mended"))
                group.barrier()
                log_tracker("trained", step=step)
        """
    page.open(lab.run(4, code, *SERVES, "--slow-window", 2, env=TOKEN))
    page.shows("#headline", "held back by rank 2 on")
    assert page.shows("#detail", " in load") and page.texts("#hosts .slow") == ["2"]
    assert "Time left" not in figures(page)
    page.shoot("straggler")
    lab.touch("mended")
    eventually(lambda: "held back" not in page.texts("#headline")[0] and not page.texts("#hosts .slow"))
    assert page.shows("#events", "Straggler: rank 2")


ENDS_AS_TOLD = """
print("up", os.environ["TORCHELASTIC_RESTART_COUNT"])
with bootstrap() as group:
    if group.rank == 3:
        until(f"go{group.generation}")
        if open(f"go{group.generation}").read():
            for shard in range(30): log_tracker(f"reading shard {shard}")
            raise ValueError("bad shard")
    group.barrier()
"""


def release(lab, generation, fails):
    (lab.folder / "draft").write_text("x" * fails)
    (lab.folder / "draft").rename(lab.folder / f"go{generation}")


@pytest.mark.parametrize("end", ["failed", "finished", "stopped", "unreachable"])
def test_an_open_page_hears_how_the_job_ends_without_linger(page, lab, end):
    job = lab.run(
        8 if end == "failed" else 4, ENDS_AS_TOLD, *SERVES, "--max-restarts", int(end == "stopped"), env=TOKEN
    )
    page.open(job)
    page.shows("#headline", "is waiting for rank 3")
    if end == "unreachable":
        job.kill()
    else:
        release(lab, 0, fails=end != "finished")
    if end == "stopped":
        page.shows("#log", "up 1")
        lab.tracker("stop").ends()
    job.wait()
    page.says(end)
    page.shows("#offline", "what it last said" if end == "unreachable" else "has exited")
    page.shows("#headline", {"failed": "because of rank 3 on", "unreachable": "unreachable since"}.get(end, end))
    assert page.driver.find_element("id", "failure").is_displayed() == (end == "failed")
    if end == "failed":
        assert page.shows("#failure-text", "reading shard 29")
        assert page.run(
            "const text = document.getElementById('failure-text'); return text.scrollHeight <= text.clientHeight"
        )
    if end in ("failed", "stopped"):
        page.shows("#events", "generation 0: First failure: rank 3")
        assert " ".join(page.texts("#failure-text, #events")).count("Traceback (most") in (1, 2)
        page.shoot(end)
    page.filter("1-0")
    assert {text.split()[2] for text in page.texts("#log div")} == {"0", "1"}


def test_the_log_loses_nothing_unsaid_and_the_keyboard_reaches_everything(page, lab):
    code = """
        if os.environ["RANK"] == "1":
            for name, count in (("few", 300), ("many", 5000)):
                until(name); print("\\n".join(f"{name} {n}" for n in range(count)))
        until("go")
        """
    job = lab.run(3, code, *SERVES, env=TOKEN)
    page.open(job)
    page.shows("#log-note", "No rank has logged")
    lab.touch("few")
    eventually(lambda: len(page.texts("#log div")) == 300)
    page.run("document.getElementById('log').scrollTop = 100")
    lab.touch("many")
    page.shows("#log", "many 4999")
    skipped = sum(int(note.split()[0].replace(",", "")) for note in page.texts("#log .note"))
    assert skipped + len(page.texts("#log .info")) == 5300
    assert (page.run("return document.getElementById('log').scrollTop"), "few 0" in page.texts("#log div")[0]) == (
        100,
        True,
    )

    webdriver.ActionChains(page.driver).send_keys(Keys.TAB, Keys.TAB, Keys.RIGHT, Keys.RIGHT, Keys.ENTER).perform()
    page.shows("#log-note", "None of the recent lines is from rank 2")
    page.filter("1 or so")
    page.shows("#log-note", "as in 0-7")


def test_logging_out_clears_every_tab_even_while_the_tracker_is_down(page, lab):
    flags = "--http-port", free_port(), "--state", "journal"
    tracker = lab.serve(1, *flags, "--job", "secret-plan", env=TOKEN)
    lab.worker("bootstrap(); log_tracker('secret line'); until('go')", env=TOKEN)
    page.open(tracker)
    page.shows("#log", "secret line")
    other = page.new_tab()
    page.shows("#log", "secret line")
    cookies = page.driver.get_cookies()
    page.log_out()
    page.shows("#login", "Token")
    page.driver.switch_to.window(other)
    page.shows("#login", "Token")
    for cookie in cookies:
        page.driver.add_cookie(cookie)
    page.driver.refresh()
    page.log_in("s3cret")

    page.shows("#log", "secret line")
    other = page.new_tab()
    page.shows("#log", "secret line")
    tracker.kill()
    page.says("unreachable")
    page.log_out()
    for tab in (page.driver.current_window_handle, other):
        page.driver.switch_to.window(tab)
        page.shows("h1", "You have logged out")
        assert "secret" not in page.driver.page_source
    lab.serve(1, *flags, "--job", "secret-plan", env=TOKEN)
    page.shows("#login", "Token")


def test_a_seventh_tab_loads_and_hears_that_the_job_was_stopped_while_forming(page, lab):
    tracker = lab.serve(2, "--http-port", 0, "--hosts", "gpu[1-2]", env=TOKEN)
    page.open(tracker)
    for _ in range(6):
        page.says("forming")
        page.new_tab()
    page.says("forming")
    tracker.signal(signal.SIGTERM)
    page.says("stopped")
    assert page.shows("#detail", "0 of 2 joined")
    assert page.texts("#missing li") == ["host gpu1", "host gpu2"]


def test_the_page_follows_a_freeze_a_resume_and_another_job_over_tls(page, lab):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(lab.folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(lab.folder / "pem")
    flags, secured = (
        ("--http-port", free_port(), "--tls-cert", "pem", "--tls-key", "pem"),
        {**TOKEN, "TRACKER_TLS_CA": "ca"},
    )
    tracker = lab.serve(1, *flags, "--state", "journal", env=TOKEN)
    lab.worker("bootstrap(); log_tracker('before'); until('more'); log_tracker('after'); until('go')", env=secured)
    page.open(tracker)
    page.shows("#log", "before")
    assert page.driver.current_url.startswith("https:")
    tracker.signal(signal.SIGSTOP)
    page.says("unreachable")
    tracker.kill()
    tracker = lab.serve(1, *flags, "--state", "journal", env=TOKEN)
    lab.touch("more")
    page.shows("#log", "after")
    assert [text.split()[-1] for text in page.texts("#log div")] == ["before", "file.", "after"]
    page.says("running")
    page.driver.refresh()
    page.shows("#log .note", "has resumed the job")

    tracker.kill()
    tracker = lab.serve(1, *flags, env=TOKEN)
    page.shows("#offline", "Another tracker now answers")
    tracker.kill()
    lab.serve(1, *flags, "--no-auth")
    page.says("forming")
    assert page.texts("#log div") == []


class Tunnel(Proxy):
    """To a port in another process's network namespace, as `ssh -L` would lead to a node's."""

    def __init__(self, pid, port):
        self._namespace = f"/proc/{pid}/ns/net"
        super().__init__(port)

    def _accept(self):
        with open(self._namespace) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0  # It moves only this thread.
        super()._accept()


def test_a_restart_that_cannot_form_names_the_host_that_did_not_come_back(page, lab, network, request):
    hosts = [network.host(f"gpu{n}", f"10.77.0.{n}") for n in (1, 2, 3)]
    where = "--address-file", lab.address_file
    hosting = "--serve", "--world-size", 6, "--max-restarts", 1, "--http-port", 8080, "--resume-timeout", 1
    code = "print('up'); until('go')"
    joiners = [lab.run(2, code, *where, prefix=host, env=TOKEN) for host in hosts[1:]]
    for joiner in joiners:  # So that the first group does not need the short timeout for their start.
        joiner.expect("waiting")
    first = lab.run(2, code, *where, *hosting, "--timeout", 4, prefix=hosts[0], env=TOKEN)
    first.expect("status page at")
    tunnel = Tunnel(first.pid, 8080)
    request.addfinalizer(tunnel.__exit__)
    page.driver.get(f"http://{tunnel.address}/")
    page.log_in("s3cret")
    eventually(lambda: len(page.texts("#hosts .running")) == len(page.texts("#log div")) == 6)
    assert page.texts("#hosts .name") == ["gpu1", "gpu2", "gpu3"]
    page.shoot("hosts")
    joiners[1].kill()
    page.shows("#headline", "is waiting for 2 more workers, after a failure of rank")
    assert page.shows("#detail", "4 of 6 joined") and page.texts("#missing li") == ["host gpu3"]
    page.shoot("restarting")
    page.shows("#headline", "did not form in time, after a failure of rank")
    page.says("failed")
    assert page.shows("#failure-text", "on gpu3") and page.texts("#missing li") == ["host gpu3"]
    first.wait()
    assert re.match(r"no restart formed after rank \d on gpu3: ", lab.json("ls", "--all")[0]["cause"])


def test_a_standbys_page_says_so_and_shows_the_job_once_it_leads(page, lab):
    flags = "--state", Etcd(lab, 1).url, "--http-port", 0
    leader = lab.serve(1, *flags, env=TOKEN)
    lab.idle_group(1, env=TOKEN)
    page.open(lab.serve(1, *flags, env=TOKEN))
    page.says("standby")
    leader.signal(signal.SIGTERM)
    page.says("running")


def test_among_2048_ranks_the_cause_stands_out_in_view(page, serve):
    tracker = serve(2048, resume_timeout=600, hosts="a-rather-long-name-[1-256].cluster.internal")
    page.log_in("s3cret")
    names = [f"a-rather-long-name-{n}.cluster.internal" for n in range(1, 257)]
    launchers = [Raw(tracker).join(role="LAUNCHER", seats=8, machine=names[n], task_id=str(n)) for n in range(2)]
    page.shows("#missing", f"host {names[2]} to {names[-1]}")
    launchers += [Raw(tracker).join(role="LAUNCHER", seats=8, machine=names[n], task_id=str(n)) for n in range(2, 256)]
    page.says("running")
    batch = pb.LogBatch(number=1, messages=["step 9 loss 2.31"], times=[1e9], levels=b"\1")
    tracker._service._runtime.relay.submit(Sender("a", range(8), names[0]), batch)
    launchers[200].send(exit={"seat": 3, "cause": "RuntimeError: CUDA error: uncorrectable ECC error", "age": 1})
    for launcher in launchers[:222]:
        launcher.send(exit={"seat": 0, "cause": "PeerLeft: a peer has gone"})
    page.shows("#headline", "rank 1603 on")
    assert (page.texts("#hosts .cause"), page.texts("#hosts .host > span")[0]) == (["1603"], names[200])
    page.shoot("cause")
    page.resize(*PHONE)
    assert page.box("#log div")["height"] < 45


def test_over_a_slow_link_the_page_stays_current_or_says_how_old_it_is(page, serve):
    tracker = serve(2048, resume_timeout=600)
    with Proxy(urlsplit(page.driver.current_url).port) as link:
        page.driver.get(f"http://{link.address}/")
        page.log_in("s3cret")
        page.says("forming")
        launchers = [Raw(tracker).join(role="LAUNCHER", seats=8, machine=f"gpu{n}", task_id=str(n)) for n in range(256)]
        page.says("running")
        for n, launcher in enumerate(launchers):
            gpus = [{"index": k, "memory_used": n + k << 28, "memory_total": 80 << 30} for k in range(8)]
            launcher.send(seen={"vitals": {"memory_used": n << 30, "memory_limit": 1 << 40, "gpus": gpus}})
        eventually(lambda: len(page.texts("#machines tr")) == 257)
        page.run("window.heard = 0; const draw = drawJob; drawJob = () => (heard++, draw())")
        before = link.bytes_passed
        eventually(lambda: page.run("return heard") >= 3)
        assert (link.bytes_passed - before) / page.run("return heard") < 500_000 / 8 / 4  # One comes each second.
        link.bytes_a_second = 300
        page.says("behind")
        assert page.shows("#offline", "This is how the job was at")
        link.bytes_a_second = 500_000 // 8
        page.says("running")


def test_two_jobs_with_one_port_keep_their_logins_through_two_tunnels(page, lab):
    port = free_port()
    trackers = [Tracker(1, host=f"127.0.0.{n}", http_port=port, token=f"s3cret{n}", job=f"job{n}") for n in (1, 2)]
    with contextlib.ExitStack() as stack:
        urls = []
        for n, tracker in enumerate(trackers, 1):
            tracker.run()
            tracker.wait_until_ready()
            stack.callback(tracker._stop, "by the test", hurry=True)
            urls.append(f"http://{stack.enter_context(Proxy(port, host=f'127.0.0.{n}')).address}/")
            page.driver.get(urls[-1])
            page.log_in(f"s3cret{n}")
            page.shows("#about", f"job{n}")
        for n, url in enumerate(urls, 1):
            page.driver.get(url)
            page.shows("#about", f"job{n}")


def test_the_report_is_one_page_that_loads_nothing(page, lab):
    record = ROOT / "tests/fixtures/format-1/record.jsonl"
    lab.tracker("report", record, "--html", "report.html", env={"TZ": "JST-9"}).ends()
    page.driver.get(f"file://{lab.folder}/report.html")
    assert (page.texts(".timeline text")[0], page.texts("#zone")) == ("0", ["All times are in JST (UTC+09:00)"])
    assert page.run("return performance.getEntriesByType('resource')") == []
    page.shoot("report")
