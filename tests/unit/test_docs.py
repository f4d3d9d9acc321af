import re

import pytest

from support.lab import ROOT
from tracker.agent import ending
from tracker.cli.run import run
from tracker.core.model.member import SEAT_TRANSITIONS
from tracker_proto import kinds, reasons
from worker._client import session
from worker._common.settings import DECLARED

SETTINGS = [(f"`{one.var.name}`", f"`{name}`", one.default_text, one.meaning) for name, one in DECLARED.items()]
PHASES = [
    (f"`{phase.name}`", phase.value, ", ".join(f"`{one.name}`" for one in following))
    for phase, following in ending.TRANSITIONS.items()
]


@pytest.mark.parametrize(
    ("page", "titles", "rows"),
    [
        ("settings.md", ("Variable", "`worker.settings.`", "Default", "Meaning"), SETTINGS),
        ("architecture.md", ("Launcher", "Meaning", "Can become"), PHASES),
    ],
    ids=["settings", "the launcher's phases"],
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
    assert column("architecture.md", title, -1) == {
        state.name: {one.name for one in following - {unlisted}}
        for state, following in transitions.items()
        if state is not unlisted
    }


def test_troubleshooting_lists_every_refusal_failure_and_warning():
    assert column("troubleshooting.md", "## Rejected").keys() == set(reasons.REJECTIONS)
    assert column("troubleshooting.md", "## First failure").keys() == set(kinds.NAMES.values())
    assert column("troubleshooting.md", "## Warnings").keys() == set(kinds.WarningKind)


def test_the_table_of_timeouts_has_every_one():
    listed = set().union(*column("timeouts.md", "# Timeouts").values())
    flags = {option.opts[0] for option in run.params if (option.metavar or "").startswith("SECONDS")}
    variables = {one.var.name for one in DECLARED.values() if one.var.name.endswith("TIMEOUT")}
    assert listed == flags | variables


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
    assert {page.name for page in pages[1:]} == set(re.findall(r"^\| \[.*\(docs/(.*?)\)", pages[0].read_text(), re.M))
