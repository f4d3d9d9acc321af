import http.client
import json
import ssl
import urllib.error
import urllib.parse
import urllib.request

import trustme
from prometheus_client.parser import text_string_to_metric_families

from support.lab import eventually


def fetch(url, token=None, context=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    try:
        with opener.open(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_only_health_is_open(lab):
    url = lab.serve(1, "--http-port", 0).expect(r"status page at (\S+)")[1]
    assert fetch(f"{url}healthz") == (200, "ok\n")
    for path in ("", "api/status", "metrics"):
        assert [fetch(url + path, token)[0] for token in (None, "wrong", lab.published.token)] == [401, 401, 200]
    assert fetch(f"{url}page/stream", "wrong")[0] == 401


def test_logging_out_ends_every_stream_of_that_login_and_no_other(lab):
    port = urllib.parse.urlsplit(lab.serve(1, "--http-port", 0).expect(r"status page at (\S+)")[1]).port

    def ask(path, cookies=(), form=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        headers = {
            "Cookie": "; ".join(cookies),
            "Content-Type": "application/x-www-form-urlencoded",
            "Connection": "close",
        }
        connection.request("GET" if form is None else "POST", path, form, headers)
        return connection.getresponse()

    def log_in():
        headers = ask("/login", form=f"token={lab.published.token}").headers
        return [cookie.partition(";")[0] for cookie in headers.get_all("Set-Cookie")]

    own, others = log_in(), log_in()
    assert [ask("/api/status", cookies).status for cookies in (own, own[:1], own[1:], [own[0], others[1]])] == [
        200,
        401,
        401,
        401,
    ]
    streams = [ask("/page/stream", cookies) for cookies in (own, own, others)]
    ask("/logout", own, form="")
    assert [json.loads(stream.readlines()[-1]) for stream in streams[:2]] == [{"is_logged_out": True}] * 2
    assert [json.loads(streams[2].readline())["job"]["state"] for _ in range(2)] == ["forming"] * 2
    assert ask("/api/status", own).status == 401


def test_status_and_metrics_tell_the_jobs_story(lab):
    url = lab.serve(2, "--http-port", 0, "--linger", "forever").expect(r"status page at (\S+)")[1]
    lab.workers(2, "with bootstrap() as group: log_tracker('x'); group.barrier(); assert group.rank")
    eventually(lambda: lab.status()["phase"] == "failed")
    lab.worker().ends(1)
    assert json.loads(fetch(f"{url}api/status", lab.published.token)[1]) == lab.status()
    families = text_string_to_metric_families(fetch(f"{url}metrics", lab.published.token)[1])
    values = {" ".join([one.name, *one.labels.values()]): one.value for family in families for one in family.samples}
    expected = {
        "tracker_workers failed": 1,
        "tracker_workers finished": 1,
        "tracker_workers running": 0,
        "tracker_failures_total": 1,
        "tracker_failures_by_kind_total exception": 1,
        "tracker_failures_by_kind_total hang": 0,
        "tracker_refusals_total finished": 1,
        "tracker_generation": 0,
        "tracker_log_lines_total": 2,
        "tracker_barrier_wait_seconds_count": 1,
    }
    assert {name: values[name] for name in expected} == expected
    assert values["tracker_formation_seconds"] > 0


def test_it_uses_tls_when_the_tracker_does(lab):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(lab.folder / "pem")
    url = lab.serve(1, "--http-port", 0, "--tls-cert", "pem", "--tls-key", "pem").expect(r"status page at (https\S+)")[
        1
    ]
    assert fetch(f"{url}healthz", context=trusting)[0] == 200


def test_a_stall_shows_in_the_metrics(lab):
    url = lab.serve(2, "--http-port", 0, "--hang-warn", 1).expect(r"status page at (\S+)")[1]
    assert "tracker_stall_seconds 0.0\n" in fetch(f"{url}metrics", lab.published.token)[1]
    lab.workers(2, "group = bootstrap()\ntime.sleep(600 * group.rank); group.barrier()")
    eventually(lambda: lab.status()["stall"])
    families = text_string_to_metric_families(fetch(f"{url}metrics", lab.published.token)[1])
    values = {family.name: family.samples[0].value for family in families}
    assert (values["tracker_stall_seconds"] >= 1, values["tracker_stragglers"]) == (True, 0)
