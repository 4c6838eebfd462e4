// Keeps a page current: fetches it again and changes only what differs, so that focus,
// scrolling and open sections stay as they are.
const EVERY = 2000;
const TIMEOUT = 20000;
const toggle = document.querySelector("#live");
const banner = document.querySelector("#stale");

// A row must not become another job's just as someone is about to press it.
const isInUse = (element) =>
  element.matches("tbody, .steady") && element.querySelector("a:hover, button:hover, :focus-visible");

function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (isInUse(old)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const olds = [...old.childNodes];
  const freshes = [...fresh.childNodes];
  freshes.forEach((child, i) => (olds[i] ? morph(olds[i], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

const isPaused = () => toggle.getAttribute("aria-pressed") === "false";
const isBusy = () => document.querySelector("dialog[open]") || !getSelection().isCollapsed;
let updated = new Date();

function warn(cause) {
  const text = `${cause} This page is as it was at ${updated.toLocaleTimeString()}.`;
  if (banner.textContent !== text) banner.textContent = text;
}

async function refresh() {
  // The address may hold a user name and password, which fetch refuses.
  const url = location.origin + location.pathname + location.search;
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const [old, fresh] = [document, page].map((each) => each.querySelector("main[data-live]"));
  if (!fresh) return warn("The dashboard refused to update this page: reload it.");
  if (response.status >= 500 && !old.querySelector("#problem")) {
    return warn(fresh.querySelector("#problem").textContent);
  }
  banner.textContent = "";
  if (isBusy() || isPaused()) return;
  morph(old, fresh);
  morph(document.querySelector("#sections"), page.querySelector("#sections"));
  document.title = page.title;
  updated = new Date();
  dispatchEvent(new Event("refreshed"));
}

async function keepCurrent() {
  const began = performance.now();
  if (!document.hidden && !isPaused() && !isBusy()) {
    await refresh().catch(() => warn("The dashboard does not answer."));
  }
  // A page that is costly to make is asked for less often.
  setTimeout(keepCurrent, Math.min(Math.max(EVERY, 5 * (performance.now() - began)), 5 * EVERY));
}

toggle.addEventListener("click", () => toggle.setAttribute("aria-pressed", isPaused()));
toggle.hidden = !document.querySelector("main[data-live]");
if (!toggle.hidden) setTimeout(keepCurrent, EVERY);
