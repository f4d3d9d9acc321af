import contextlib
import json
from pathlib import Path

import click

from tracker.cli import jobs, log_sources
from tracker.records import bundle, events, folder, story, words
from tracker.records.folder import RecordedJob
from worker._common.console import say
from worker._common.text import count


@click.command()
@click.argument("job", required=False, metavar="[JOB|DIR|FILE]")
@click.option("--json", "in_json", is_flag=True, help="Print JSON.")
@click.option("--html", metavar="FILE", help="Write one self-contained page, with a timeline.")
@click.option("--bundle", "archive", metavar="FILE", help="Write the report, the record and the log as one zip file.")
def report(job: str | None, in_json: bool, html: str | None, archive: str | None) -> None:
    """Tell what ran where, what went wrong, and what it cost.

    JOB is an id, its beginning or a name, DIR is what --log-dir wrote, and FILE a bundle. By default it is your
    latest job.

    \b
    Examples:
      tracker report
      tracker report logs/ --html night.html
      tracker report 0b44 --bundle night.zip
    """
    if job and bundle.is_one(path := Path(job).expanduser()):
        if archive:
            raise ValueError(f"{job} is a bundle already; copy it")
        told = bundle.read_story(path, say)
    else:
        told = _tell(job, archive)
    if html:
        _write_html(Path(html).expanduser(), told)
    if in_json or not (html or archive):
        click.echo(json.dumps(told) if in_json else words.as_text(told))


def _tell(job: str | None, archive: str | None) -> story.Story:
    try:
        entry = _chosen(job)
    except OSError as error:
        raise ValueError(f"Cannot read {error.filename}: {error.strerror}") from None
    status = None
    if entry.is_running and entry.live:  # Only its tracker knows what is true just now.
        from tracker.cli import remote

        status = remote.status_of(entry)
    recorded, until = jobs.events_of(entry), jobs.last_seen(entry)
    if archive:
        log = log_sources.of_record(entry)
        lines = bundle.write(Path(archive).expanduser(), recorded, entry.phase, until, log)
        say(f"wrote {archive}, with the report, the record and {count(lines, 'line')}; `tracker report FILE` reads it")
    return story.tell(recorded, entry.phase, until, status)


def _chosen(job: str | None) -> RecordedJob:
    if job is None:
        if not (found := folder.entries(say)):
            raise ValueError(f"No job is recorded in {folder.of_user()}; give the folder of a job's --log-dir")
        return found[0]
    path = Path(job).expanduser()
    if path.is_dir() and any(any(path.glob(pattern)) for pattern in folder.COPIES):
        found = folder.copies_in(path, say)
        if found[1:]:
            say(f"{path} holds {len(found)} jobs; this is the latest")
    elif path.is_file() and path.suffix == ".jsonl":
        found = [folder.entry(path)]
    else:
        found = folder.matching(job, folder.entries(say))
        if not found and path.is_file():  # A record under another name. A job comes first: a script may share its name.
            with contextlib.suppress(events.Damaged):
                return folder.entry(path)
        found = found and [jobs.latest_of(job, found)]
    if not found:
        raise ValueError(f"{job!r} names no recorded job, and no folder that holds a record; see `tracker ls --all`")
    return found[0]


def _write_html(path: Path, told: story.Story) -> None:
    from tracker.records.html import as_html

    try:
        path.write_text(as_html(told), "utf-8")
    except OSError as error:
        raise ValueError(f"Cannot write --html {path}: {error.strerror}; choose another path") from None
    say(f"wrote {path}")
