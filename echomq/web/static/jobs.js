// Drives what is too long for one request, a bounded step at a time: a search, the first count of
// dead jobs, and a bulk action. The server keeps nothing between steps, so any process may answer.
const AT_ONCE = 1000;
const find = (selector, within = document) => within.querySelector(selector);
const number = (count) => count.toLocaleString("en-US");
const many = (count) => `${number(count)} job${count === 1 ? "" : "s"}`;
const parse = (text) => new DOMParser().parseFromString(text, "text/html");

async function ask(address, options) {
  // The page's own address may hold a user name and password, which fetch refuses.
  const response = await fetch(location.origin + address, { signal: AbortSignal.timeout(30000), ...options });
  const text = await response.text();
  if (response.ok) return text;
  throw new Error(find("#problem", parse(text))?.textContent ?? "The dashboard refused.");
}

function more(cursor) {
  const query = new URLSearchParams(location.search);
  query.set("more", cursor);
  return ask(`${location.pathname}?${query}`);
}

const reason = (error) => (error.name === "Error" ? error.message : "The dashboard does not answer.");

// A search adds rows as it finds them, until the page is full.
let search = null;

// A job that is found again takes the place of its old row.
function addRows(body, rows, way) {
  const jobOf = (row) => find("th a", row).getAttribute("href");
  const shown = new Map([...body.rows].map((row) => [jobOf(row), row]));
  const { true: again = [], false: added = [] } = Object.groupBy(rows, (row) => shown.has(jobOf(row)));
  for (const row of again) shown.get(jobOf(row)).replaceWith(row);
  body[way === "next" ? "append" : "prepend"](...added);
}

async function goOn() {
  const [list, pause, run] = [find("#list"), find("#pause"), (search = {})];
  const isBackwards = find("#reach[data-way=prev]");
  list.dataset.driven = "";
  Object.assign(pause, { hidden: false, textContent: "Stop" });
  try {
    for (let reach; (reach = find("#reach[data-more]")); ) {
      const { more: cursor, way, rows } = reach.dataset;
      if (list.querySelectorAll("tbody tr:not(.gone)").length >= rows) break;
      const page = parse(await more(cursor));
      if (search !== run) return;
      addRows(find("tbody", list), page.querySelectorAll("#list tbody tr"), way);
      if (!find("#reach", page)) page.body.innerHTML = `<span id="reach"></span><a data-way="${way}" hidden></a>`;
      for (const part of ["#reach", `a[data-way=${way}]`]) find(part).replaceWith(find(part, page));
    }
    if (!find("tbody tr", list)) {
      if (isBackwards) return location.replace(find("#first").href);
      find("#reach").textContent = `The search is complete. No ${find("#first") ? "more " : ""}jobs match.`;
    }
    pause.hidden = true;
  } catch (error) {
    find("#reach").textContent = reason(error);
    pause.textContent = "Go on";
  }
  search = null;
}

addEventListener("click", ({ target }) => {
  if (target.id !== "pause") return;
  if (!search) return goOn();
  search = null;
  target.textContent = "Go on";
});

// After a change to one of its rows, the list is no longer ours to keep.
addEventListener("submit", ({ target, defaultPrevented }) => {
  if (target.method !== "post" || !target.closest("#list[data-keep]")) return;
  if (defaultPrevented && find("dialog[open]")) return;
  search = null;
  delete find("#list").dataset.keep;
});

// The page's own refreshes show the count, and these keep it going between them.
let isCounting = false;

async function countDead() {
  isCounting = true;
  try {
    while (!document.hidden && find("#counting", parse(await more("1"))));
  } catch {
    // The next refresh says what is wrong.
  }
  isCounting = false;
}

function start() {
  if (find("#list[data-keep]:not([data-driven])")) goOn();
  if (find("#counting") && !isCounting) countDead();
}
addEventListener("refreshed", start);
start();

// Each job comes before those that it depends on, so that none dies of a dependency or is started.
function dependantsFirst(keys, parents) {
  const waiting = new Map(keys.map((key) => [key, 0]));
  const among = (key) => (parents[key] ?? []).filter((parent) => waiting.has(parent));
  for (const parent of keys.flatMap(among)) waiting.set(parent, waiting.get(parent) + 1);
  const order = keys.filter((key) => !waiting.get(key));
  for (const key of order) {
    for (const parent of among(key)) {
      waiting.set(parent, waiting.get(parent) - 1);
      if (!waiting.get(parent)) order.push(parent);
    }
  }
  return order;
}

// A bulk action holds the ids that it counted, and posts those and no others.
function driveBulk(form) {
  const [headline, bar, go, stop] = ["#headline", "progress", "#go", "#stop"].map((part) => find(part, form));
  const { verb, done, total } = form.dataset;
  const [jobs, tasks, notes] = [new Map(), new Map(), new Map()];
  const add = (counts, more) => Object.entries(more).forEach(([name, n]) => counts.set(name, (counts.get(name) ?? 0) + n));
  let { cursor } = JSON.parse(form.dataset.step);
  let [scanned, sent, changed, isStopped, order] = [0, 0, 0, false, null];

  function take(step) {
    for (const job of step.jobs.split(" ").filter(Boolean)) jobs.set(job.replace(/:\w+/, ""), job);
    add(tasks, step.tasks);
    scanned += step.scanned;
    cursor = step.cursor;
  }

  function offer(label, isShown = true) {
    Object.assign(go, { textContent: label, ariaLabel: label, hidden: !isShown, disabled: !jobs.size });
  }

  // Runs `step` while it gives true. Gives why it ended early, or "".
  async function repeat(step) {
    const hadFocus = document.activeElement === go;
    [isStopped, go.hidden, stop.hidden, bar.hidden] = [false, true, false, false];
    if (hadFocus) stop.focus();
    try {
      while (await step()) if (isStopped) return "Stopped.";
      return "";
    } catch (error) {
      return reason(error);
    } finally {
      stop.hidden = true;
    }
  }

  async function count() {
    find("#partial")?.remove();
    find("#breakdown").textContent = "";
    const early = await repeat(async () => {
      headline.textContent = `Counting: ${many(jobs.size)} so far, among ${number(scanned)} of ${number(+total)}.`;
      bar.value = scanned / total;
      take(JSON.parse(await more(cursor)));
      return cursor;
    });
    const states = Map.groupBy(jobs.values(), (job) => job.split(":")[1]);
    const byState = [...states].map(([state, all]) => `${number(all.length)} ${state}`).join(", ");
    const byTask = [...tasks].sort((a, b) => b[1] - a[1]).map(([task, n]) => `${task} (${number(n)})`);
    find("#breakdown").textContent = [byState, ...byTask].join(" · ");
    const among = early && ` They are among the first ${number(scanned)} of ${number(+total)}.`;
    headline.textContent = `${early} ${many(jobs.size)} will be ${done.toLowerCase()}.${among}`;
    bar.hidden = true;
    offer(`${verb} ${many(jobs.size)}`);
  }

  async function post(fields) {
    return JSON.parse(await ask(form.getAttribute("action"), { method: "POST", body: new URLSearchParams(fields) }));
  }

  // Blocked jobs come first, and the others oldest first. The server orders each batch itself.
  async function putInOrder() {
    const { true: blocked = [], false: others = [] } = Object.groupBy([...jobs.keys()].sort(), (key) => jobs.get(key).startsWith(":blocked:", 14));
    const parents = {};
    for (let n = 0; blocked.length > AT_ONCE && n < blocked.length; n += AT_ONCE) {
      headline.textContent = `Reading dependencies: ${number(n)} of ${many(blocked.length)}.`;
      Object.assign(parents, await post({ parents: 1, jobs: blocked.slice(n, n + AT_ONCE).map((key) => jobs.get(key)).join(" ") }));
      if (isStopped) return;
    }
    order = [...dependantsFirst(blocked, parents), ...others].map((key) => jobs.get(key));
  }

  async function change() {
    const progress = () => `${done} ${number(changed)} of ${many(jobs.size)}.`;
    const warn = (event) => event.preventDefault();
    addEventListener("beforeunload", warn);
    find("#advice").hidden = true;
    bar.value = sent / jobs.size;
    const early = await repeat(async () => {
      if (!order) await putInOrder();
      if (isStopped) return true;
      const batch = order.slice(sent, sent + AT_ONCE);
      const report = await post({ step: 1, jobs: batch.join(" ") });
      sent += batch.length;
      changed += report.changed;
      add(notes, report.notes);
      bar.value = sent / order.length;
      headline.textContent = progress();
      return sent < order.length;
    });
    removeEventListener("beforeunload", warn);
    const left = jobs.size - sent;
    const lines = [...notes].filter(([, n]) => n).map(([text, n]) => `${number(n)} ${text}.`);
    if (left) lines.push(`${number(left)} not done${early === "Stopped." ? "" : ", or not confirmed"}.`);
    find("#notes").replaceChildren(...lines.map((line) => Object.assign(document.createElement("li"), { textContent: line })));
    find("#notes").hidden = !lines.length;
    headline.textContent = `${early} ${progress()}`;
    offer(`${verb} the other ${many(left)}`, left > 0);
    find("#back").focus();
  }

  take({ ...JSON.parse(form.dataset.step), jobs: form.elements.jobs.value });
  stop.addEventListener("click", (event) => (isStopped = event.detail < 2));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!go.hidden) change();
  });
  if (cursor) count();
}

if (find("#bulk")) driveBulk(find("#bulk"));
