// The log, and its filter by rank.

const LOG_LINES = 2000, LOG_LINES_WHILE_READING = 20000;
const REPLACED = "The tracker was replaced here. Its last lines may be only in the log file.";
const RESUMED = "This tracker has resumed the job. Earlier lines are only in the log file.";

let cursor = { instance: "", term: "", after: 0 };
let lines = [], filter = [], hasPicked = false; // `lines` are those of all ranks, whatever the filter.
let follows = true, scrolledTo = 0;

function drawLine([time, rank, host, level, text]) {
  if (rank === null) return element("div", "note", text);
  return element("div", level, element("span", "", `${clock(time)} [rank ${rank} ${host}] `), text);
}

function drawLines(some, replaces) {
  const log = byId("log");
  follows ||= replaces;
  if (replaces) log.replaceChildren();
  log.append(...some.map(drawLine));
  while (log.children.length > (follows ? LOG_LINES : LOG_LINES_WHILE_READING)) log.firstChild.remove();
  if (follows) log.scrollTop = log.scrollHeight;
  const typed = byId("ranks").value.trim();
  if (filter === null) setText("log-note", "Give ranks as numbers or ranges, as in 0-7, 12.");
  else if (log.children.length) setText("log-note", "");
  else setText("log-note", typed ? `None of the recent lines is from rank ${typed}.` : "No rank has logged a line yet.");
}

function hearLog(instance, log) {
  if (cursor.instance !== instance) {
    cursor = { instance, term: "", after: 0 };
    lines = [];
    drawLines([], true);
  }
  const note = cursor.term !== log.term && (cursor.term ? REPLACED : job.is_resumed && RESUMED);
  const gap = note ? [[0, null, "", "", note]] : [];
  cursor = { instance, term: log.term, after: log.end };
  lines = [...lines, ...gap, ...log.lines].slice(-LOG_LINES_WHILE_READING);
  if (!filter?.length) drawLines([...gap, ...log.lines], false);
  else if (hasPicked || log.picked.length) drawLines([...gap, ...log.picked], !hasPicked);
  hasPicked = true;
}

// What this page already holds is shown at once, and is all that there is once the tracker has gone.
function setFilter(typed) {
  byId("ranks").value = typed;
  byId("all-ranks").hidden = !typed;
  const spans = typed.replace(/\s*-\s*/g, "-").split(/[\s,;]+/).filter(Boolean).map((span) => /^(\d{1,9})(?:-(\d{1,9}))?$/.exec(span));
  filter = spans.includes(null) ? null : spans.map(([, first, last]) => [+first, +(last ?? first)].sort((a, b) => a - b));
  const isWanted = ([, rank]) => !filter?.length || (rank !== null && filter.some(([first, last]) => first <= rank && rank <= last));
  drawLines(lines.filter(isWanted), true);
  hasPicked = false;
  connection?.abort("anew");
}

// Only scrolling up stops following. Lines that wrap anew, as when a phone is turned, do not.
byId("log").addEventListener("scroll", ({ target: log }) => {
  follows = log.scrollHeight - log.scrollTop - log.clientHeight < 8 || (follows && log.scrollTop >= scrolledTo);
  scrolledTo = log.scrollTop;
});
byId("ranks").addEventListener("input", ({ target }) => setFilter(target.value));
byId("all-ranks").addEventListener("click", () => setFilter(""));
byId("hosts").addEventListener("click", ({ target }) =>
  target.matches(".seat") && setFilter(target.textContent === byId("ranks").value ? "" : target.textContent));
