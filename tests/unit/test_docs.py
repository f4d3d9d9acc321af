import re

import pytest

from support.lab import ROOT
from tracker.agent import ending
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


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
