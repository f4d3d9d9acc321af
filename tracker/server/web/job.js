"use strict";
// Draws the job, as view.py has worked it out. Workers' text is only ever set as text.

const SHELF_HOSTS = 96; // The browser skips the layout of shelves that are out of sight.
const byId = (id) => document.getElementById(id);
const drawn = new WeakMap();

let job = null;

// Every time on the page is in the tracker's zone, as in its own messages and reports.
const clock = (seconds) => new Date((seconds + (job?.utc_offset ?? 0)) * 1000).toISOString().slice(11, 19);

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

function drawState(state, tone, headline, note) {
  document.title = `${state} · ${job?.job || "tracker"}`;
  document.body.className = `${tone} ${state === "unreachable" || state === "standby" ? "stale" : ""}`;
  setText("phase", state);
  setText("headline", headline);
  setText("offline", note);
}

// A part of the page that has nothing to say takes no room.
function drawPart(id, data, draw) {
  const part = byId(id);
  part.hidden = !data?.length;
  redraw(part.lastElementChild, data, (some) => (some ? draw(some) : []));
}

// The first line says what happened, and the rest is its evidence.
function drawVerdict(text) {
  const [first] = text.split("\n", 1);
  return [element("span", "verdict", first), text.slice(first.length)];
}

function drawHost([host, seats]) {
  const cells = seats.map(([rank, state]) =>
    Object.assign(element("button", `seat ${state}`, rank ?? ""), { title: state, tabIndex: -1 }));
  return element("div", "host", element("span", "name", host), ...cells);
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

function drawEvent([kind, date, generation, first, rest]) {
  const line = [element("time", "", date), ` generation ${generation}: ${first}`];
  if (!rest) return element("p", `event ${kind}`, ...line);
  return element("details", `event ${kind}`, element("summary", "", ...line), element("pre", "", rest));
}

function drawReading([text, share, isTrouble], title) {
  const bar = share === null ? [] : [Object.assign(element("progress", ""), { value: share, ariaHidden: true })];
  const cell = element("td", isTrouble ? "trouble" : "", ...bar, text);
  cell.dataset.title = title;
  return cell;
}

function drawMachines([titles, ...rows]) {
  if (!titles) return [];
  const head = element("tr", "", ...titles.map((title) => element("th", "", title)));
  const body = rows.map((row) => element("tr", "", ...row.map((cell, index) => drawReading(cell, titles[index]))));
  return [element("table", "", head, ...body)];
}

const drawTerm = ([name, text]) => [element("dt", "", name), element("dd", "", text)];

function drawProgress({ figures, share, note }) {
  byId("progress").hidden = !job.has_formed;
  redraw(byId("figures"), figures, () => figures.map((figure) => element("div", "", ...drawTerm(figure))));
  Object.assign(byId("share"), { value: share ?? 0, hidden: share === null });
  setText("progress-note", note);
  // The plot is markup, but holds only numbers and our own words.
  redraw(byId("plot"), job.plot, (markup) => [document.createRange().createContextualFragment(markup)]);
  redraw(byId("costs"), job.costs, (costs) => costs.flatMap(drawTerm));
}

function drawJob() {
  drawState(job.state, job.tone, job.headline, "");
  setText("about", job.about);
  setText("detail", job.detail);
  Object.assign(byId("joining"), { max: job.world_size, value: job.joined, hidden: job.state !== "forming" });
  drawPart("missing", job.missing, (names) => names.map((name) => element("li", "", name)));
  drawPart("failure", job.failure, drawVerdict);
  drawPart("stall", job.stall, drawVerdict);
  drawPart("note", job.note, (text) => [text]);
  drawPart("out", job.out, (hosts) => hosts.map((text) => element("pre", "", text)));
  drawPart("warnings", job.warnings, (warnings) =>
    warnings.map(([date, text]) => element("p", "event warning", element("time", "", date), ` ${text}`)));
  drawProgress(job.progress);
  redraw(byId("legend"), Object.entries(job.states).sort(), (states) =>
    states.map(([state, count]) => element("li", "", element("i", `seat ${state}`), `${count.toLocaleString()} ${state}`)));
  drawHosts(job.hosts);
  setText("hidden", job.hidden ? `${job.hidden.toLocaleString()} more ranks are counted but not drawn.` : "");
  drawPart("machines", job.machines, drawMachines);
  drawPart("history", job.events, (events) => events.map(drawEvent));
  setText("zone", `All times are in the tracker's zone, ${job.zone}.`);
}

byId("hosts").addEventListener("keydown", (event) => {
  const seats = allSeats(), at = seats.indexOf(event.target);
  const to = { ArrowLeft: at - 1, ArrowUp: at - 8, ArrowRight: at + 1, ArrowDown: at + 8, Home: 0, End: seats.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  focusSeat(seats[to]);
});
