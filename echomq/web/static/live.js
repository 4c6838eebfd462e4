// Keeps a page current, and posts its forms without a reload. It changes only what differs, so
// that focus, scrolling, typing and open sections stay as they are.
const EVERY = 2000;
const SOON = 250;
const SLOW = 5000;
const TIMEOUT = 20000;
const NOTICE_FOR = 8000;
const main = document.querySelector("main");
const toggle = document.querySelector("#live");
const banner = document.querySelector("#stale");
const notice = document.querySelector("#notice");

// What makes an element the same one in the next copy of the page.
function keyOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const row = node.matches("tbody > tr") && (node.querySelector("th a")?.getAttribute("href") ?? node.querySelector("th")?.textContent);
  const section = node.matches("section") && node.getAttribute("aria-label");
  return `${node.nodeName} ${node.getAttribute("id") || row || section || node.classList[0]}`;
}

const isAimedAt = (element) => element.querySelector("a:hover, button:hover, :focus-visible");

// A row must not become another's, or move, just as someone is about to press it.
function morphInPlace(old, fresh, pressed) {
  const rows = Map.groupBy(fresh.children, keyOf);
  for (const row of old.children) {
    const same = rows.get(keyOf(row))?.shift();
    if (isAimedAt(row) && !row.contains(pressed)) continue;
    if (same) morph(row, same, pressed);
    else row.classList.add("gone");
  }
}

function morph(old, fresh, pressed) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("[data-keep]") && fresh.matches("[data-keep]")) return;
  if (old.matches(".steady") && isAimedAt(old) && !pressed) return;
  if (old.matches("tbody") && (isAimedAt(old) || old.querySelector("input:checked"))) {
    return morphInPlace(old, fresh, pressed);
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const olds = [...old.childNodes];
  const keys = olds.map(keyOf);
  let next = 0;
  for (const child of [...fresh.childNodes]) {
    const at = keys.indexOf(keyOf(child), next);
    if (at < 0 || (at > next && child.nodeType !== Node.ELEMENT_NODE)) {
      old.insertBefore(child, olds[next] ?? null);
      continue;
    }
    olds.slice(next, at).forEach((skipped) => skipped.remove());
    morph(olds[at], child, pressed);
    next = at + 1;
  }
  olds.slice(next).forEach((child) => child.remove());
}

let updated = new Date();
let isPosting = false;
let posts = 0;
let timer, noticeTimer;

const isOff = () => sessionStorage.getItem("echomq-live") === "off";
const isWanted = () => main.querySelector("[data-soon]") || (main.matches("[data-live]") && !isOff());
const isBusy = () => isPosting || document.querySelector("dialog[open]") || !getSelection().isCollapsed;

function showState() {
  toggle.hidden = !main.matches("[data-live]");
  toggle.setAttribute("aria-pressed", !isOff());
  toggle.classList.toggle("failing", Boolean(banner.textContent || main.querySelector("#problem")));
}

function warn(cause) {
  const text = cause && `${cause} This page is as it was at ${updated.toISOString().slice(11, 19)} UTC.`;
  if (banner.textContent !== text) banner.textContent = text;
  showState();
}

function tell(text, tone) {
  notice.hidden = !text;
  notice.className = `notice ${tone}`;
  notice.firstElementChild.textContent = text;
  clearTimeout(noticeTimer);
  if (tone === "accent") noticeTimer = setTimeout(() => tell("", ""), NOTICE_FOR);
}

const noticeOf = (page) => page.querySelector("#notice:not([hidden])");
const wordsOf = (element) => [element.firstElementChild.textContent, element.classList[1]];

async function load(address, options) {
  // The page's own address may hold a user name and password, which fetch refuses.
  const response = await fetch(location.origin + address, { signal: AbortSignal.timeout(TIMEOUT), ...options });
  const text = await response.text();
  const isPage = response.headers.get("content-type")?.startsWith("text/html");
  const page = new DOMParser().parseFromString(isPage ? text : "", "text/html");
  const problem = page.querySelector("#problem")?.textContent;
  return { response, page, problem, refusal: !page.querySelector("#main") && (isPage ? "Reload the page." : text.slice(0, 300)) };
}

function show(page, pressed) {
  const top = pressed?.getBoundingClientRect().top;
  morph(main, page.querySelector("#main"), pressed);
  morph(document.querySelector("#sections"), page.querySelector("#sections"));
  if (pressed?.isConnected && pressed.offsetParent) scrollBy(0, pressed.getBoundingClientRect().top - top);
  document.title = page.title;
  updated = new Date();
  warn("");
  dispatchEvent(new Event("refreshed"));
}

async function refresh() {
  const before = posts;
  const { response, page, problem, refusal } = await load(location.pathname + location.search);
  if (refusal !== false) return warn(`The dashboard refused to update this page. ${refusal}`);
  if (response.status >= 500 && !main.querySelector("#problem")) return warn(problem);
  warn("");
  if (before === posts && isWanted() && !isBusy()) show(page);
}

function schedule(took = 0) {
  clearTimeout(timer);
  // A page that is costly to make is asked for less often.
  const wait = Math.min(Math.max(EVERY, 5 * took), 5 * EVERY);
  timer = setTimeout(keepCurrent, main.querySelector("[data-soon]") && !banner.textContent ? SOON : wait);
}

async function keepCurrent() {
  const began = performance.now();
  if (!document.hidden && isWanted() && !isBusy()) {
    const slow = setTimeout(() => banner.textContent || warn("No answer has come yet."), SLOW);
    await refresh().catch(() => warn("The dashboard does not answer."));
    clearTimeout(slow);
  }
  schedule(performance.now() - began);
}

function isHere(url) {
  const fields = (search) => [...new URLSearchParams(search)].filter(([, value]) => value).sort().join();
  return url.pathname === location.pathname && fields(url.search) === fields(location.search);
}

async function post(form, pressed) {
  const body = new URLSearchParams(new FormData(form, pressed));
  const action = pressed?.getAttribute("formaction") ?? form.getAttribute("action");
  const { response, page, problem, refusal } = await load(action, { method: "POST", body });
  if (refusal !== false) return tell(`Nothing was changed. ${refusal}`, "bad");
  if (!response.ok && !response.redirected) return tell(problem, "bad");
  const words = noticeOf(page) ? wordsOf(noticeOf(page)) : ["", ""];
  if (response.redirected && !isHere(new URL(response.url))) {
    sessionStorage.setItem("echomq-notice", JSON.stringify(words));
    return location.assign(response.url);
  }
  tell(...words);
  if (response.status >= 500) return warn(problem);
  form.reset();
  show(page, pressed ?? form);
}

addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (event.defaultPrevented || (submitter?.getAttribute("formmethod") ?? form.getAttribute("method")) !== "post") return;
  event.preventDefault();
  if (isPosting) return;
  isPosting = true;
  posts++;
  main.setAttribute("aria-busy", true);
  await post(form, submitter).catch(() => tell("No answer came, so the change may or may not have been made.", "bad"));
  main.removeAttribute("aria-busy");
  isPosting = false;
  schedule();
});

toggle.addEventListener("click", () => {
  sessionStorage.setItem("echomq-live", isOff() ? "on" : "off");
  showState();
});
notice.querySelector("button").addEventListener("click", () => tell("", ""));
addEventListener("visibilitychange", () => document.hidden || keepCurrent());

const carried = JSON.parse(sessionStorage.getItem("echomq-notice"));
sessionStorage.removeItem("echomq-notice");
if (carried || noticeOf(document)) tell(...(carried ?? wordsOf(notice)));
showState();
schedule();
