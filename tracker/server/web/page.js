"use strict";
// Workers' text is only ever set as textContent.

const SHELF_HOSTS = 96; // The browser skips the layout of shelves that are out of sight.
const LOG_LINES = 500;
const byId = (id) => document.getElementById(id);
const drawn = new WeakMap();
let logEnd = 0;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Leaves what has not changed alone, which keeps a large job quick and a selection in place.
function redraw(parent, data, draw) {
  const key = JSON.stringify(data);
  if (drawn.get(parent) !== key) parent.replaceChildren(...draw(data));
  drawn.set(parent, key);
}

const setText = (id, text) => redraw(byId(id), text, () => [text]);

function drawHost([host, seats]) {
  const cells = seats.map(([rank, state]) => Object.assign(element("b", `seat ${state}`, rank ?? ""), { title: state }));
  return element("div", "host", element("span", "", host), ...cells);
}

function drawHosts(hosts) {
  const shelves = byId("hosts"), wanted = Math.ceil(hosts.length / SHELF_HOSTS);
  while (shelves.children.length > wanted) shelves.lastChild.remove();
  while (shelves.children.length < wanted) shelves.append(element("div", "shelf"));
  [...shelves.children].forEach((shelf, index) =>
    redraw(shelf, hosts.slice(index * SHELF_HOSTS, (index + 1) * SHELF_HOSTS), (some) => some.map(drawHost)));
}

function drawJob(job) {
  document.title = `${job.phase} · ${job.job || "tracker"}`;
  byId("phase").className = job.phase;
  setText("phase", job.phase);
  const size = `${job.joined.toLocaleString()} of ${job.world_size.toLocaleString()} joined`;
  setText("about", [job.job && `job ${job.job}`, size, `generation ${job.generation}`].filter(Boolean).join(" · "));
  setText("headline", job.headline);
  Object.assign(byId("progress"), { max: job.world_size, value: job.joined, hidden: job.phase !== "forming" });

  byId("failure").hidden = !job.failure;
  setText("failure-title", job.phase === "failed" ? "What went wrong" : "Why the job restarted");
  setText("failure-text", job.failure ?? "");

  byId("stall").hidden = !job.stall;
  setText("stall-text", job.stall ?? "");

  const unlisted = job.missing_count - job.missing.length;
  byId("missing").hidden = !job.missing.length;
  redraw(byId("missing-list"), [...job.missing, ...(unlisted ? [`${unlisted} more`] : [])], (names) =>
    names.map((name) => element("li", "", name)));

  redraw(byId("legend"), Object.entries(job.states).sort(), (states) =>
    states.map(([state, count]) => element("li", "", element("b", `seat ${state}`, count.toLocaleString()), state)));
  drawHosts(job.hosts);
  setText("hidden", job.hidden ? `${job.hidden.toLocaleString()} more ranks are counted but not drawn.` : "");
}

async function fetchJson(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(10000) });
  if (response.status === 401) location.reload();
  if (!response.ok) throw new RangeError(await response.text());
  return response.json();
}

async function updateLog() {
  const log = byId("log"), after = logEnd, typed = byId("ranks").value;
  const { lines, end } = await fetchJson(`page/log?${new URLSearchParams({ after, ranks: typed })}`);
  if (after !== logEnd || typed !== byId("ranks").value) return;
  const atBottom = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  logEnd = end;
  for (const [time, rank, host, level, text] of lines) {
    const parts = [new Date(time * 1000).toTimeString().slice(0, 8), `[rank ${rank} ${host}]`, text];
    log.append(element("div", level, ...parts.map((part) => element("span", "", part))));
  }
  while (log.children.length > LOG_LINES) log.firstChild.remove();
  if (atBottom) log.scrollTop = log.scrollHeight;
}

async function update() {
  try {
    drawJob(await fetchJson("page/job"));
    await updateLog();
    byId("offline").hidden = true;
  } catch (error) {
    setText("offline", error instanceof RangeError ? error.message : "The tracker does not answer. This is what it last said.");
    byId("offline").hidden = false;
  }
}

function filterLog(ranks) {
  byId("ranks").value = ranks;
  byId("log").replaceChildren();
  logEnd = 0;
  update();
}

byId("ranks").addEventListener("input", (event) => filterLog(event.target.value));
byId("hosts").addEventListener("click", ({ target }) => target.matches(".seat") && filterLog(target.textContent));
(async function poll() {
  await update();
  setTimeout(poll, 1000);
})();
