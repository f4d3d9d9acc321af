"use strict";
// The tracker sends a line of JSON every second, and at once when something happens. This script only draws it.
// Workers' text is only ever set as text.

const SHELF_HOSTS = 96; // The browser skips the layout of shelves that are out of sight.
const LOG_LINES = 2000, LOG_LINES_WHILE_READING = 20000;
const SILENCE_MS = 6000;
const byId = (id) => document.getElementById(id);
const clock = (ms) => new Date(ms).toTimeString().slice(0, 8);
const drawn = new WeakMap();

let job = null, heardAt = Date.now(), connection = null;
let cursor = { instance: "", term: "", after: 0 };
let lines = [], filter = [], hasPicked = false; // `lines` are those of all ranks, whatever the filter.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Leaves what has not changed alone, which keeps a large job quick, and a selection or an open fold in place.
function redraw(parent, data, draw) {
  const key = JSON.stringify(data);
  if (drawn.get(parent) !== key) parent.replaceChildren(...draw(data));
  drawn.set(parent, key);
}

const setText = (id, text) => redraw(byId(id), text, () => [text]);

function drawState(state, headline, note) {
  document.title = `${state} · ${job?.job || "tracker"}`;
  document.body.className = state === "unreachable" || state === "standby" ? "stale" : "";
  byId("phase").className = state;
  setText("phase", state);
  setText("headline", headline);
  setText("offline", note);
  byId("offline").hidden = !note;
}

// ---- The job ----

function drawHost([host, seats]) {
  const cells = seats.map(([rank, state]) =>
    Object.assign(element("button", `seat ${state}`, rank ?? ""), { title: state, tabIndex: -1 }));
  return element("div", "host", element("span", "", host), ...cells);
}

function drawHosts(hosts) {
  const shelves = byId("hosts"), wanted = Math.ceil(hosts.length / SHELF_HOSTS);
  const focused = shelves.contains(document.activeElement) && document.activeElement;
  while (shelves.children.length > wanted) shelves.lastChild.remove();
  while (shelves.children.length < wanted) shelves.append(element("div", "shelf"));
  [...shelves.children].forEach((shelf, index) =>
    redraw(shelf, hosts.slice(index * SHELF_HOSTS, (index + 1) * SHELF_HOSTS), (some) => some.map(drawHost)));
  if (focused && !focused.isConnected) focusSeat(allSeats().find((seat) => seat.textContent === focused.textContent));
  if (!shelves.querySelector("[tabindex='0']")) shelves.querySelector(".seat")?.setAttribute("tabindex", 0);
}

const allSeats = () => [...byId("hosts").querySelectorAll(".seat")];

// All seats together are one stop for the Tab key.
function focusSeat(seat) {
  if (!seat) return;
  byId("hosts").querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  seat.tabIndex = 0;
  seat.focus();
}

function drawEvent([kind, time, generation, first, rest]) {
  const line = [element("time", "", new Date(time * 1000).toLocaleString("sv")), ` generation ${generation}: ${first}`];
  if (!rest) return element("p", `event ${kind}`, ...line);
  return element("details", `event ${kind}`, element("summary", "", ...line), element("pre", "", rest));
}

function drawSpan([kind, seconds, title, generation]) {
  const span = Object.assign(element("span", kind, kind === "running" ? generation : ""), { title });
  span.style.flexGrow = 1000 * seconds;
  return span;
}

function drawJob() {
  drawState(job.state, job.headline, "");
  setText("about", job.about);
  Object.assign(byId("progress"), { max: job.world_size, value: job.joined, hidden: job.state !== "forming" });
  for (const part of ["failure", "stall"]) {
    byId(part).hidden = !job[part];
    setText(`${part}-text`, job[part] ?? "");
  }
  byId("missing").hidden = !job.missing.length;
  redraw(byId("missing-list"), job.missing, (names) => names.map((name) => element("li", "", name)));
  byId("out").hidden = !job.out.length;
  redraw(byId("out-list"), job.out, (hosts) => hosts.map((text) => element("pre", "", text)));
  redraw(byId("legend"), Object.entries(job.states).sort(), (states) =>
    states.map(([state, count]) => element("li", "", element("b", `seat ${state}`, count.toLocaleString()), state)));
  drawHosts(job.hosts);
  setText("hidden", job.hidden ? `${job.hidden.toLocaleString()} more ranks are counted but not drawn.` : "");
  redraw(byId("timeline"), job.timeline, (spans) => spans.map(drawSpan));
  redraw(byId("key"), Object.entries(job.totals), (totals) =>
    totals.map(([kind, total]) => element("li", "", element("i", kind), `${kind} ${total}`)));
  redraw(byId("events"), job.events, (events) => events.map(drawEvent));
}

// ---- The log ----

function drawLine([time, rank, host, level, text]) {
  if (rank === null) return element("div", "note", text);
  return element("div", level, element("span", "", `${clock(time * 1000)} [rank ${rank} ${host}] `), text);
}

function drawLines(some, replaces) {
  const log = byId("log"), follows = replaces || log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  if (replaces) log.replaceChildren();
  log.append(...some.map(drawLine));
  while (log.children.length > (follows ? LOG_LINES : LOG_LINES_WHILE_READING)) log.firstChild.remove();
  if (follows) log.scrollTop = log.scrollHeight;
  const typed = byId("ranks").value.trim();
  if (filter === null) setText("log-note", "Give ranks as numbers or ranges, as in 0-7, 12.");
  else if (log.children.length) setText("log-note", "");
  else setText("log-note", typed ? `None of the recent lines is from rank ${typed}.` : "No rank has logged a line yet.");
}

function hearLog(log) {
  const isNewTerm = cursor.term && cursor.term !== log.term;
  const gap = isNewTerm ? [[0, null, "", "", "The tracker was replaced here. Its last lines may be only in the log file."]] : [];
  cursor = { instance: cursor.instance, term: log.term, after: log.end };
  lines = [...lines, ...gap, ...log.lines].slice(-LOG_LINES_WHILE_READING);
  if (!filter?.length) drawLines([...gap, ...log.lines], false);
  else if (hasPicked || log.picked.length) drawLines([...gap, ...log.picked], !hasPicked);
  hasPicked = true;
}

// What this page already holds is shown at once, and is all that there is once the tracker has gone.
function setFilter(typed) {
  byId("ranks").value = typed;
  const spans = typed.replace(/\s*-\s*/g, "-").split(/[\s,;]+/).filter(Boolean).map((span) => /^(\d{1,9})(?:-(\d{1,9}))?$/.exec(span));
  filter = spans.includes(null) ? null : spans.map(([, first, last]) => [+first, +(last ?? first)]);
  const isWanted = ([, rank]) => !filter?.length || (rank !== null && filter.some(([first, last]) => first <= rank && rank <= last));
  drawLines(lines.filter(isWanted), true);
  hasPicked = false;
  connection?.abort("filter");
}

// ---- The tracker ----

function hear(message) {
  heardAt = Date.now();
  byId("logout").hidden = !message.has_login;
  if (!message.job) return drawState("standby", "This tracker stands by", "Another tracker leads the job, if any does.");
  if (cursor.instance !== message.instance) {
    cursor = { instance: message.instance, term: "", after: 0 };
    lines = [];
    drawLines([], true);
  }
  job = message.job;
  drawJob();
  hearLog(message.log);
}

async function listen() {
  const query = { ...cursor, ranks: (filter ?? []).map((span) => span.join("-")), picked: hasPicked ? cursor.after : 0 };
  const own = (connection = new AbortController());
  let silence = setTimeout(() => own.abort(), SILENCE_MS), unread = "";
  const response = await fetch(`page/stream?${new URLSearchParams(query)}`, { signal: own.signal });
  if (!response.ok) return response.status;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part; !(part = await reader.read()).done; ) {
    clearTimeout(silence);
    silence = setTimeout(() => own.abort(), SILENCE_MS);
    const whole = (unread + part.value).split("\n");
    unread = whole.pop();
    whole.forEach((line) => hear(JSON.parse(line)));
  }
}

function drawSilence(isAnotherTracker) {
  const other = isAnotherTracker ? " Another tracker now answers here. Reload to log in to it." : "";
  if (job?.has_ended) drawState(job.state, job.headline, `The tracker has exited, and this is how the job ended.${other}`);
  else drawState("unreachable", `The tracker has been unreachable since ${clock(heardAt)}`, `Below is what it last said.${other}`);
}

byId("ranks").addEventListener("input", ({ target }) => setFilter(target.value));
byId("hosts").addEventListener("click", ({ target }) => target.matches(".seat") && setFilter(target.textContent));
byId("hosts").addEventListener("keydown", (event) => {
  const seats = allSeats(), at = seats.indexOf(event.target);
  const to = { ArrowLeft: at - 1, ArrowUp: at - 8, ArrowRight: at + 1, ArrowDown: at + 8, Home: 0, End: seats.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  focusSeat(seats[to]);
});

(async () => {
  for (;;) {
    const status = await listen().catch(() => 0);
    if (connection.signal.reason === "filter") continue;
    drawSilence(status === 401);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
})();
