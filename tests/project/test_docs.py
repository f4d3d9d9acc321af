import re

import click
import pytest

from support.lab import ROOT
from tracker import cli
from tracker.agent import ending
from tracker.cli.run import run
from tracker.cli.serve import serve
from tracker.core.model.member import SEAT_TRANSITIONS
from tracker_proto import kinds, limits, reasons
from worker._client import session
from worker._common.settings import DECLARED

SETTINGS = [(f"`{one.var.name}`", f"`{name}`", one.default_text, one.meaning) for name, one in DECLARED.items()]
PHASES = [
    (f"`{phase.name}`", phase.value, ", ".join(f"`{one.name}`" for one in following))
    for phase, following in ending.TRANSITIONS.items()
]


def flags_of(command):
    """The two cells of each flag that --help-all shows."""
    shown = [one for one in command.params if isinstance(one, click.Option) and not one.hidden]
    rows = [(f"{', '.join(one.opts)} {one.metavar or ''}".strip(), one.help) for one in shown if one.name != "help_all"]
    return [(f"`{flag}`".replace("|", r"\|"), meaning.replace("|", r"\|")) for flag, meaning in rows]


def flags_of_other_commands():
    """A flag that means the same to several commands has one row."""
    commands = {}
    for name in cli._COMMANDS:
        for row in flags_of(cli._tracker.get_command(None, name)):
            if name != "run" and not (name == "serve" and row in flags_of(run)):
                commands.setdefault(row, []).append(f"`{name}`")
    return [(", ".join(names), *row) for row, names in commands.items()]


SHARED_FLAGS = [row for row in flags_of(serve) if row in flags_of(run)]
LAUNCHER_FLAGS = [row for row in flags_of(run) if row not in SHARED_FLAGS]


@pytest.mark.parametrize(
    ("page", "titles", "rows"),
    [
        ("reference.md", ("Flag of `run` and `serve`", "Meaning"), SHARED_FLAGS),
        ("reference.md", ("Flag of `run`", "Meaning"), LAUNCHER_FLAGS),
        ("reference.md", ("Command", "Flag", "Meaning"), flags_of_other_commands()),
        ("reference.md", ("Variable", "`worker.settings.`", "Default", "Meaning"), SETTINGS),
        ("dev/architecture.md", ("Launcher", "Meaning", "Can become"), PHASES),
    ],
    ids=["shared flags", "the launcher's flags", "other flags", "settings", "the launcher's phases"],
)
def test_a_table_comes_from_the_code(request, page, titles, rows):
    """`pytest --rewrite` updates it."""
    path, head = ROOT / "docs" / page, f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|\n"
    table = head + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    current = re.sub(re.escape(head) + r"(\|.*\n)*", lambda _: table, path.read_text())
    if request.config.getoption("--rewrite"):
        path.write_text(current)
    assert table in current
    assert current == path.read_text()


def column(page, title, place=0):
    """The first cell of each row of the tables under `title`, with the names in backticks of the cell at `place`."""
    text = re.search(rf"^{title}.*?\n(\|.*?\n)\n", (ROOT / "docs" / page).read_text() + "\n", re.M | re.S)[1]
    rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| `")]
    return {row[0].strip(" `"): set(re.findall(r"`(.+?)`", row[place])) for row in rows}


@pytest.mark.parametrize(
    ("title", "transitions", "unlisted"),
    [("A seat's states", SEAT_TRANSITIONS, None), ("A session's states", session.TRANSITIONS, session.State.CLOSED)],
    ids=["seat", "session"],
)
def test_a_table_of_states_agrees_with_the_code(title, transitions, unlisted):
    assert column("dev/architecture.md", title, -1) == {
        state.name: {one.name for one in following - {unlisted}}
        for state, following in transitions.items()
        if state is not unlisted
    }


def test_troubleshooting_lists_every_refusal_failure_and_warning():
    assert column("troubleshooting.md", "## Rejected").keys() == set(reasons.REJECTIONS)
    assert column("troubleshooting.md", "## First failure").keys() == set(kinds.NAMES.values())
    assert column("troubleshooting.md", "## Warnings").keys() == set(kinds.WarningKind)


def test_the_table_of_timeouts_has_every_one():
    listed = set().union(*column("reference.md", "## Timeouts").values())
    flags = {option.opts[0] for option in run.params if (option.metavar or "").startswith("SECONDS")}
    variables = {one.var.name for one in DECLARED.values() if one.var.name.endswith("TIMEOUT")}
    assert listed == flags | variables


# How a row of the reference's limits begins, and the limits that it gives.
LIMITS = {
    "World size": "WORLD_SIZE",
    "Processes of one launcher": "LAUNCHER_SEATS",
    "A task id": "NAME_BYTES",
    "Labels": "LABELS",
    "A token": "TOKEN_BYTES",
    "An address file": "ADDRESS_FILE_BYTES CANDIDATES",
    "A host list": "HOST_LIST NAME_BYTES",
    "A host file": "ADDRESS_FILE_BYTES",
    "A value in the store": "VALUE_BYTES",
    "All values": "GATHERED_BYTES",
    "A store key": "STORE_KEY_BYTES",
    "The store": "STORE_KEYS STORE_BYTES",
    "Open store calls": "OPEN_STORE_CALLS",
    "A gRPC message": "MESSAGE_BYTES",
    "Replies": "UNSENT_BYTES",
    "Streams": "UNJOINED_STREAMS UNJOINED_SECONDS",
    "Names, ranks or keys": "LISTED_ABSENT",
    "A line": "LOG_LINE_CHARS",
    "Lines that wait for the console": "LOG_UNSHOWN_CHARS LOG_MOST_UNSHOWN_CHARS",
    "A job's kept log": "KEPT_LOGS_BYTES",
    "Lines that wait for the kept log": "LOG_UNKEPT_CHARS",
    "A log line's fields": "LOG_FIELDS_CHARS LOG_FIELD_DEPTH",
    "A worker's log queue": "LOG_QUEUE_CHARS",
    "The size of a pipeline's patterns": "PATTERN_SIZE",
    "A pattern of the pipeline": "PATTERN_SECONDS",
    "Our own messages": "UNPRINTED_CHARS",
    "The history": "LOG_HISTORY_CHARS",
    "Lines held by `dedupe`": "LOG_HELD_LINES",
    "A failure's cause": "CAUSE_CHARS TRACEBACK_CHARS",
    "A failure's last lines": "LAST_LINES LAST_LINE_CHARS",
    "A message from a probe": "PROBE_MESSAGE_BYTES",
    "Python processes": "PROBED_PROCESSES",
    "torch process groups": "SEEN_GROUPS",
    "Hosts whose failed health check": "UNHEALTHY_HOSTS",
    "The grace": "LONGEST_GRACE",
    "A profile": "PROFILE_SECONDS PROFILE_STACKS",
    "A debugger's command": "DEBUG_LINE_BYTES",
    "A debugger's output": "DEBUG_UNREAD_BYTES",
    "Threads of one rank": "HELD_THREADS",
    "Warnings": "WARNINGS",
    "Disks and GPUs": "WATCHED_DISKS WATCHED_GPUS",
    "Hosts in the status": "LISTED_HOSTS",
    "A reading of a mount": "DRIVER_SECONDS",
    "What hosts are compared in": "FACTS COMPARED_TOPICS COMPARED_FILE_BYTES",
    "Callers at a pre-flight listener": "CHECK_CALLS",
    "URLs": "NOTIFIED_URLS",
    "Notifications that wait": "WAITING_NOTIFICATIONS",
    "Job records": "RECORDS",
    "One record": "RECORD_BYTES RECORDED_HOSTS",
    "Launch lines": "RECORDED_LINES LAUNCH_LINE_CHARS RECORDED_PACKAGES",
    "git's answers": "GIT_SECONDS",
}


def test_the_limits_are_those_of_the_code():
    text = (ROOT / "docs/reference.md").read_text().partition("## Limits\n")[2].partition("\n## ")[0]
    units = {"": 1, "KiB": limits.KIB, "MiB": limits.MIB}
    for what, names in LIMITS.items():
        cell = re.search(rf"^\| {re.escape(what)}[^|]*\|([^|]*)", text, re.M)[1]
        found = re.findall(r"(\d+(?:,\d{3})*) ?([KM]iB|)", cell)
        numbers = {int(number.replace(",", "")) * units[unit] for number, unit in found}
        assert {getattr(limits, name) for name in names.split()} <= numbers, what


def names_under(heading):
    text = (ROOT / "docs/reference.md").read_text().partition(f"{heading}\n")[2].partition("\n#")[0]
    return set(re.findall(r"`(\w+)[`{]", text))


def test_the_table_of_metrics_has_every_one():
    source = (ROOT / "tracker/server/web/metrics.py").read_text()
    counters = re.findall(r'Counter\w*\(\s*"(tracker_\w+)"', source)
    names = {f"{name}_total" if name in counters else name for name in re.findall(r'"(tracker_\w+)"', source)}
    assert {name for name in names_under("## Metrics") if name.startswith("tracker_")} == names


def test_the_reference_has_every_key_of_the_status():
    keys = set(re.findall(r'"(\w+)": ', (ROOT / "tracker/status_json.py").read_text()))
    assert keys
    assert keys - names_under("### The status") == set()


def test_links_lead_somewhere():
    manual = list((ROOT / "docs").rglob("*.md"))
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *manual]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
    listed = re.findall(r"^\| \[.*\((docs/.*?)\)", (ROOT / "README.md").read_text(), re.M)
    assert {ROOT / path for path in listed} == set(manual)
