// Enqueue a task for a Python worker and print its result, with nothing but Node.
//
//   for name in push number register; do echomq script $name --json > $name.json; done
//   ECHOMQ_URL=valkey://localhost:6379 node enqueue.mjs default tasks.add '[1, 2]'
//
// It speaks to one primary, without TLS. A real program would use its Valkey client for
// `call`, and a msgpack library for `unpack`.
import { randomBytes, randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { connect } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

const KEEP_SECONDS = 3600, REMEMBER_MS = 60_000, WAIT_MS = 30_000, TRIES = 5;
const [queue, task, args = "[]", kwargs = "{}"] = process.argv.slice(2);

class Refusal extends Error {} // The server answered, with an error.

// One command on a connection of its own.
async function call(...command) {
  const url = new URL(process.env.ECHOMQ_URL);
  const login = [url.username || "default", url.password].map(decodeURIComponent);
  const commands = [["SELECT", url.pathname.slice(1) || 0], command, ["QUIT"]];
  if (url.password) commands.unshift(["AUTH", ...login]);
  const socket = connect(url.port || 6379, url.hostname), chunks = [];
  socket.setTimeout(5000, () => socket.destroy(new Error("the server did not answer")));
  socket.on("data", (chunk) => chunks.push(chunk));
  const bulk = (word) => `$${Buffer.byteLength(String(word))}\r\n${word}\r\n`;
  socket.write(commands.map((words) => `*${words.length}\r\n${words.map(bulk).join("")}`).join(""));
  await once(socket, "close");
  let rest = Buffer.concat(chunks);
  const replies = commands.map(() => {
    const end = rest.indexOf("\r\n");
    if (end < 0) throw new Error("the reply was cut short");
    const kind = rest.toString("latin1", 0, 1), line = rest.toString("utf8", 1, end);
    rest = rest.subarray(end + 2);
    if (kind === "-") throw new Refusal(line);
    if (kind !== "$") return line;
    if (line === "-1") return null;
    const value = rest.subarray(0, Number(line));
    rest = rest.subarray(Number(line) + 2);
    return value;
  });
  return replies.at(-2);
}

const newToken = () => randomBytes(8).toString("hex");
let sender = randomUUID(), lastToken = newToken();

function key(template) {
  const prefix = new URL(process.env.ECHOMQ_URL).searchParams.get("prefix") ?? "echomq";
  return template.replace(/<(\w+)>/g, (_, name) => ({ prefix, queue, sender })[name]);
}

function run(name, ...argv) {
  const { source, keys } = JSON.parse(readFileSync(`${name}.json`));
  return call("EVAL", source, keys.length, ...keys.map(key), ...argv);
}

// Every try has the same token, so a job is written once however many replies are lost.
async function enqueue(payload) {
  const token = newToken();
  for (let tries = 1; ; tries++) {
    try {
      const id = await run("push", lastToken + token, REMEMBER_MS, "", KEEP_SECONDS, payload);
      lastToken = token;
      return String(id);
    } catch (error) {
      if (error.message.startsWith("ECHOMQ_UNREGISTERED")) await register();
      else if (error.message.startsWith("ECHOMQ_SUPERSEDED")) sender = randomUUID();
      else if (error.message.startsWith("ECHOMQ_FULL") && tries < TRIES) await sleep(200 * tries);
      else if (error instanceof Refusal || tries >= TRIES) throw error;
      else await sleep(100 * tries);
    }
  }
}

async function register() {
  const number = await run("number", queue);
  if (number === "0") throw new Error("the server has no queue numbers left");
  await run("register", queue, number);
}

async function result(id) {
  for (const deadline = Date.now() + WAIT_MS; Date.now() < deadline; await sleep(50)) {
    const row = await call("HGET", key("<prefix>:{<queue>}:rows"), id);
    if (!row) throw new Error(`${id} is no longer stored`);
    const state = row.toString("latin1", 0, 1), start = 21 + row.readUInt16BE(17);
    const extras = start > 21 ? unpack(row.subarray(21)) : {};
    if (state === "d") throw new Error(`${id} failed: ${extras.last_error}`);
    if (state === "x") throw new Error(`${id} was cancelled`);
    if (state !== "c") continue;
    if (!extras.result_size) return unpack(row.subarray(start));
    return unpack(await call("HGET", key("<prefix>:{<queue>}:data"), `${id}r`));
  }
  throw new Error(`${id} has not finished: is a worker running?`);
}

// The first msgpack value in a buffer, if it is of the kinds that JSON has.
function unpack(bytes) {
  let at = 0;
  const take = (size) => bytes.subarray(at, (at += size));
  const whole = (size) => BigInt(`0x${take(size).toString("hex")}`);
  const count = (size) => Number(whole(size));
  const list = (length, item) => Array.from({ length }, item);
  const map = (length) => Object.fromEntries(list(length, () => [next(), next()]));
  function next() {
    const tag = count(1);
    if (tag < 0x80 || tag >= 0xe0) return tag < 0x80 ? tag : tag - 256;
    if (tag < 0x90) return map(tag & 15);
    if (tag < 0xa0) return list(tag & 15, next);
    if (tag < 0xc0) return take(tag & 31).toString();
    if (tag <= 0xc3) return tag === 0xc0 ? null : tag === 0xc3;
    if (tag === 0xca) return take(4).readFloatBE();
    if (tag === 0xcb) return take(8).readDoubleBE();
    const size = 1 << (tag & 3);
    if (tag >= 0xcc && tag <= 0xcf) return count(size);
    if (tag >= 0xd0 && tag <= 0xd3) return Number(BigInt.asIntN(8 * size, whole(size)));
    if (tag >= 0xd9 && tag <= 0xdb) return take(count(size / 2)).toString();
    if (tag >= 0xdc) return tag <= 0xdd ? list(count(2 * size), next) : map(count(size / 2));
    throw new Error("the result holds bytes or a Python type, which JSON lacks");
  }
  return next();
}

try {
  if (!task || !process.env.ECHOMQ_URL) {
    throw new Error("usage: ECHOMQ_URL=... node enqueue.mjs QUEUE TASK [ARGS] [KWARGS]");
  }
  if (!/^[\w.:-]{1,256}$/.test(queue)) throw new Error("a queue's name may use only A-Z a-z 0-9 . _ : -");
  const id = await enqueue(JSON.stringify([task, JSON.parse(args), JSON.parse(kwargs)]));
  console.log(JSON.stringify({ id, result: await result(id) }));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
