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

// Draws a node for each item. Those that are there already are left alone, which keeps a large job quick, and a
// selection, the focus or an open fold in place.
function redraw(parent, items, draw) {
  const old = new Map();
  for (const node of parent.childNodes) old.set(drawn.get(node), [...(old.get(drawn.get(node)) ?? []), node]);
  const nodes = items.map((item) => {
    const key = JSON.stringify(item), node = old.get(key)?.shift() ?? draw(item);
    drawn.set(node, key);
    return node;
  });
  for (const node of [...old.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) node === next ? (next = next.nextSibling) : parent.insertBefore(node, next);
}

// Word by word, so that a count of seconds in it takes no selection away.
const drawWords = (parent, text) => redraw(parent, text.split(/(?<=\s)(?=\S)/), (word) => new Text(word));
const setText = (id, text) => drawWords(byId(id), text);

function drawState(state, tone, headline, note) {
  document.title = `${state} · ${job?.job || "tracker"}`;
  document.body.className = `${tone} ${["unreachable", "standby", "behind"].includes(state) ? "stale" : ""}`;
  setText("phase", state);
  setText("headline", headline);
  setText("offline", note);
}

// A part of the page that has nothing to say takes no room.
function drawPart(id, items, draw) {
  byId(id).hidden = !items.length;
  redraw(byId(id).lastElementChild, items, draw);
}

// The first line says what happened, and the rest is its evidence.
function drawVerdict(id, text) {
  const [first] = text.split("\n", 1), [verdict, evidence] = byId(`${id}-text`).children;
  byId(id).hidden = !text;
  drawWords(verdict, first);
  drawWords(evidence, text.slice(first.length));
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
  [...shelves.children].forEach((shelf, n) => redraw(shelf, hosts.slice(n * SHELF_HOSTS, (n + 1) * SHELF_HOSTS), drawHost));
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

function drawMachine(row) {
  const [titles] = job.machines;
  return element("tr", "", ...row.map((cell, n) => (row === titles ? element("th", "", cell) : drawReading(cell, titles[n]))));
}

const drawTerm = ([name, text]) => element("div", "", element("dt", "", name), element("dd", "", text));

function drawProgress({ figures, share, note }) {
  byId("progress").hidden = !job.has_formed;
  redraw(byId("figures"), figures, drawTerm);
  Object.assign(byId("share"), { value: share ?? 0, hidden: share === null });
  setText("progress-note", note);
  // The plot is markup, but holds only numbers and our own words.
  redraw(byId("plot"), [job.plot], (markup) => Object.assign(element("div", ""), { innerHTML: markup }));
  redraw(byId("costs"), job.costs, drawTerm);
}

function drawJob() {
  drawState(job.state, job.tone, job.headline, "");
  setText("about", job.about);
  drawPart("detail", job.detail, (line) => element("p", "", line));
  Object.assign(byId("joining"), { max: job.world_size, value: job.joined, hidden: job.state !== "forming" });
  drawPart("missing", job.missing, (name) => element("li", "", name));
  drawVerdict("failure", job.failure ?? "");
  drawVerdict("stall", job.stall ?? "");
  drawPart("out", job.out, (text) => element("pre", "", text));
  drawProgress(job.progress);
  redraw(byId("legend"), Object.entries(job.states).sort(), ([state, count]) =>
    element("li", "", element("i", `seat ${state}`), `${count.toLocaleString()} ${state}`));
  drawHosts(job.hosts);
  setText("hidden", job.hidden ? `${job.hidden.toLocaleString()} more ranks are counted but not drawn.` : "");
  byId("machines").hidden = !job.machines.length;
  redraw(document.querySelector("table"), job.machines, drawMachine);
  drawPart("history", job.events, drawEvent);
  setText("zone", `All times are in the tracker's zone, ${job.zone}.`);
}

byId("hosts").addEventListener("keydown", (event) => {
  const seats = allSeats(), at = seats.indexOf(event.target);
  const to = { ArrowLeft: at - 1, ArrowUp: at - 8, ArrowRight: at + 1, ArrowDown: at + 8, Home: 0, End: seats.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  focusSeat(seats[to]);
});
