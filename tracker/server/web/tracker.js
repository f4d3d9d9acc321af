// Listens to the tracker, and keeps this browser's tabs in step with each other.

const SILENCE_MS = 6000, BEHIND_MS = 5000, RETRY_MS = 1000;
const otherTabs = new BroadcastChannel("tracker");
const pause = () => new Promise((resolve) => setTimeout(resolve, RETRY_MS));

let connection = null, heardAt = Date.now(), loginCookie = null, isLoggedOut = false;

// By this name the tracker counts a browser's streams, and makes the tabs beyond the first few poll.
function browserName() {
  try {
    return (localStorage.browser ??= Math.random().toString(36).slice(2));
  } catch {
    return ""; // Storage is forbidden.
  }
}

// A message says how long after the request it was made, so its age is known without the tracker's clock.
function hear(message, askedAt) {
  if (message.is_logged_out || isLoggedOut) return forget();
  heardAt = askedAt + 1000 * message.after;
  loginCookie = message.login;
  byId("logout").hidden = !loginCookie;
  if (!message.job) return drawState("standby", "calm", "This tracker stands by", "Another tracker leads the job, if any does.");
  if (message.job.has_ended && !job?.has_ended) otherTabs.postMessage({ instance: message.instance, ended: message.job });
  job = message.job;
  drawJob();
  hearLog(message.instance, message.log);
}

// Returns "polled" if the tracker has ended the stream on purpose, and "refused" if it does not know this login.
async function listen() {
  const ranks = (filter ?? []).map((span) => span.join("-"));
  const query = { ...cursor, ranks, picked: hasPicked ? cursor.after : 0, browser: browserName() };
  const own = (connection = new AbortController()), askedAt = Date.now();
  let silence = setTimeout(() => own.abort(), SILENCE_MS), unread = "";
  const response = await fetch(`page/stream?${new URLSearchParams(query)}`, { signal: own.signal });
  if (!response.ok) return response.status === 401 ? "refused" : "";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part; !(part = await reader.read()).done; ) {
    clearTimeout(silence);
    silence = setTimeout(() => own.abort(), SILENCE_MS);
    const whole = (unread + part.value).split("\n");
    unread = whole.pop();
    const messages = whole.map((line) => JSON.parse(line));
    messages.forEach((message) => hear(message, askedAt));
    if (job && !job.has_ended && Date.now() - heardAt > BEHIND_MS) {
      drawState("behind", job.tone, job.headline, `The connection is slow. This is how the job was at ${clock(heardAt / 1000)}.`);
      if (messages.length) return own.abort("anew"); // What is still on its way is old too.
    }
    if (messages.at(-1)?.must_poll) return "polled";
  }
}

function drawSilence(isAnotherTracker) {
  const other = isAnotherTracker ? " Another tracker now answers here. Reload to log in to it." : "";
  if (job?.has_ended) return drawState(job.state, job.tone, job.headline, `The tracker has exited, and this is how the job ended.${other}`);
  drawState("unreachable", "watch", `The tracker has been unreachable since ${clock(heardAt / 1000)}`, `This is what it last said.${other}`);
}

const loginName = () => document.cookie.split("; ").find((one) => one.startsWith(`${loginCookie}=`))?.split("=")[1];

// Leaves nothing of the job in this tab, and shows the login form as soon as a tracker answers.
async function forget() {
  if (isLoggedOut) return;
  isLoggedOut = true;
  connection?.abort();
  [job, lines] = [null, []];
  document.title = "Logged out · tracker";
  document.body.className = "";
  document.body.replaceChildren(element("h1", "", "You have logged out"));
  while (!(await fetch("healthz").catch(() => null))?.ok) await pause();
  location.reload();
}

// Deleting the cookie ends the login, whether or not the tracker hears of it.
byId("logout").addEventListener("click", () => {
  const form = new URLSearchParams({ name: loginName() ?? "" });
  document.cookie = `${loginCookie}=; path=/; max-age=0`;
  navigator.sendBeacon("logout", form);
  otherTabs.postMessage({ is_logged_out: true });
  forget();
});

// A tab that polls may ask a moment too late to hear the job's end from the tracker itself.
otherTabs.addEventListener("message", ({ data }) => {
  if (data.is_logged_out) return forget();
  if (isLoggedOut || data.instance !== cursor.instance || job?.has_ended) return;
  job = data.ended;
  drawJob();
});

(async () => {
  while (!isLoggedOut) {
    const outcome = await listen().catch(() => "");
    if (isLoggedOut || (loginCookie && !loginName())) return forget();
    if (connection.signal.reason === "anew") continue;
    if (outcome !== "polled") drawSilence(outcome === "refused");
    await pause();
  }
})();
