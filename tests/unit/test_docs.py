import re

from support.lab import ROOT
from worker._common.settings import DECLARED


def test_the_table_of_settings_comes_from_their_declarations(request):
    """`pytest --rewrite` updates it."""
    path, head = ROOT / "docs/settings.md", "| Variable | `worker.settings.` | Default | Meaning |\n|---|---|---|---|\n"
    rows = [f"| `{one.var.name}` | `{name}` | {one.default_text} | {one.meaning} |\n" for name, one in DECLARED.items()]
    current = re.sub(re.escape(head) + r"(\|.*\n)*", lambda _: head + "".join(rows), path.read_text())
    if request.config.getoption("--rewrite"):
        path.write_text(current)
    assert rows[0] in current
    assert current == path.read_text()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
