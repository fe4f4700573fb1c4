// Keeps the hub's page current: fetches it again, and changes only what differs.
"use strict";

const POLL_MS = 2000;
// A hub that has not answered for this long counts as gone.
const STALE_MS = 7000;
// A request gets longer, so that a busy hub still gets through.
const GIVE_UP_MS = 30000;

// Only differences between the browser's own times are used, so its clock need not agree with the hub's.
// It takes both, as one can be set back and the other stops while a laptop sleeps.
const stamp = () => [Date.now(), performance.now()];
let answered = stamp();
let title = document.title;
let problem = "";

async function poll() {
  try {
    // Not location.href: fetch refuses a URL that holds a password.
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(GIVE_UP_MS) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    const main = fresh.getElementById("collexport");
    if (main) {
      keepingFocus(() => update(document.getElementById("collexport"), main));
      keepSubject();
      [answered, title, problem] = [stamp(), fresh.title, ""];
    } else if (response.status === 401) {
      problem = "The hub wants its read token: reload this page.";
    } else {
      problem = `Something else answers in the hub's place (HTTP ${response.status}).`;
    }
  } catch {
    problem = "The hub does not answer. A job's own hub ends with its job, and collexport analyze then has the report.";
  }
  showAge();
  setTimeout(poll, POLL_MS);
}

// "/" shows the only job, or else the list. Whichever it is must stay while jobs come and go.
function keepSubject() {
  const { address } = document.getElementById("collexport").dataset;
  if (address && !location.search) history.replaceState(null, "", address);
}

// A row that moves in the list is a new element with the same key.
function keepingFocus(change) {
  const key = document.activeElement?.dataset.key;
  change();
  if (key) document.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

function showAge() {
  const age = Math.max(...stamp().map((now, i) => now - answered[i]));
  const why = problem || (age > STALE_MS ? "The hub does not answer." : "");
  const seconds = Math.round(age / 1000);
  const length = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  document.getElementById("lost").textContent = why && `Stale: this page is ${length} old. ${why}`;
  document.body.classList.toggle("stale", Boolean(why));
  document.title = why ? "stale · collexport" : title;
}

// Selected text waits, so that it can be copied. A new verdict has a new key, and never waits.
function update(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName || shown.dataset?.key !== fresh.dataset?.key) {
    shown.replaceWith(fresh);
  } else if (shown.nodeType === Node.TEXT_NODE) {
    if (shown.data !== fresh.data && !isSelected(shown)) shown.data = fresh.data;
  } else {
    for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === shown.getAttribute(name)) continue;
      if (value === null) shown.removeAttribute(name);
      else shown.setAttribute(name, value);
    }
    const [before, after] = [[...shown.childNodes], [...fresh.childNodes]];
    after.forEach((child, i) => (before[i] ? update(before[i], child) : shown.append(child)));
    before.slice(after.length).forEach((child) => child.remove());
  }
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

keepSubject();
setTimeout(poll, POLL_MS);
setInterval(showAge, 1000);
