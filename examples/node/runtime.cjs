// A small Node runtime for poolmgr. It needs only the standard library.
//
// It starts generic, loads one function when it gets POST /v2/specialize, and passes every later
// request to that function, which is CommonJS or an ES module:
//
//     export default async (request) => `Hello from ${request.path}`;
//
// A function returns a body or {status, headers, body}. A body is a string, bytes, or a stream or
// generator of those. The entry point is "file.export", "file" or "export"; the default is the
// package's main file, and its default export or "main". The request's "env", if any, is added to
// process.env before the code is imported.
//
// It listens on $RUNTIME_HOST (default: all addresses) and $RUNTIME_PORT (default: 8888). On
// SIGTERM it stops listening, finishes the requests that are running, and exits.
//
// It is one file, so that a Go program can embed it.

"use strict";

const { AsyncLocalStorage } = require("node:async_hooks");
const fs = require("node:fs");
const http = require("node:http");
const path = require("node:path");
const { pathToFileURL } = require("node:url");
const { inspect } = require("node:util");
const { runInNewContext } = require("node:vm");

/**
 * @typedef {object} Request What a function is called with.
 * @property {string} method
 * @property {string} path As it was sent, with its escapes.
 * @property {Record<string, string>} query The last value of each parameter.
 * @property {http.IncomingHttpHeaders} headers Their names are in lower case.
 * @property {Buffer} body
 */
/** @typedef {(request: Request) => unknown} Handler */
/** @typedef {string | Uint8Array} Part */

const MAX_BODY = 64 << 20;
const TEXT = "text/plain; charset=utf-8";
const FRAMING = ["connection", "content-length", "transfer-encoding"];
const EXTENSIONS = ["", ".js", ".mjs", ".cjs", "/index.js", "/index.mjs", "/index.cjs"];
const exit = process.exit;

// Loading: the code finds what it would as a script.

/**
 * Imports a function from a file or a folder.
 * @param {string} code
 * @param {string} entryPoint
 * @returns {Promise<Handler>}
 */
async function load(code, entryPoint) {
  const dot = entryPoint.lastIndexOf(".");
  let [file, name] = [code, entryPoint.slice(dot + 1)];
  if (fs.statSync(code).isDirectory()) {
    try {
      linkPackage(code);
    } catch {
      // The code may be on a volume that is read-only.
    }
    const whole = entryPoint && findFile(code, [entryPoint]);
    const stems = dot < 0 ? mainFiles(code) : [entryPoint.slice(0, dot)];
    file = whole || findFile(code, stems);
    name = whole ? "" : name;
    if (!file) {
      throw new Error(`the package has no ${stems.join(" or ")} (.js, .mjs or .cjs); check the entry point`);
    }
  } else if ([path.basename(code), path.parse(code).name].includes(entryPoint)) {
    name = "";
  }

  const module = await importFile(file);
  // What CommonJS exports is the default export to an import, and a compiler's has one of its own.
  const choices = name
    ? [module?.[name], module?.default?.[name]]
    : [module, module?.default, module?.default?.default, module?.main, module?.default?.main];
  const handler = choices.find((choice) => typeof choice === "function");
  if (!handler) {
    const wanted = name || "as its default or as main";
    const found = Object.keys(module ?? {}).join(", ") || "nothing";
    throw new TypeError(`${path.basename(file)} exports no function ${wanted}; it exports ${found}`);
  }
  return handler;
}

/**
 * Returns the first file that one of stems names, or "".
 * @param {string} folder
 * @param {string[]} stems
 */
function findFile(folder, stems) {
  const files = stems.flatMap((stem) => EXTENSIONS.map((extension) => path.join(folder, stem + extension)));
  return files.find((file) => fs.existsSync(file) && fs.statSync(file).isFile()) ?? "";
}

/**
 * Returns the names that a package's main file may have.
 * @param {string} folder
 * @returns {string[]}
 */
function mainFiles(folder) {
  const file = path.join(folder, "package.json");
  const manifest = fs.existsSync(file) ? require(file) : {};
  let exported = manifest.exports;
  while (exported && typeof exported === "object") {
    exported = exported["."] ?? exported.node ?? exported.import ?? exported.require ?? exported.default;
  }
  return [exported, manifest.main, "index", "main"].filter((stem) => typeof stem === "string");
}

/**
 * Imports CommonJS or an ES module. Only import() allows a top-level await, but require is faster.
 * @param {string} file
 * @returns {Promise<any>}
 */
async function importFile(file) {
  try {
    return require(file);
  } catch (error) {
    if (!["ERR_REQUIRE_ASYNC_MODULE", "ERR_REQUIRE_ESM"].includes(Object(error).code)) throw error;
    return import(pathToFileURL(file).href);
  }
}

/**
 * Lets relative paths reach a package's files, as well as secrets, configs and userfunc. Entering
 * the package would take links to the secrets in it, and a function may serve its folder.
 * @param {string} folder
 */
function linkPackage(folder) {
  const userfunc = path.dirname(folder);
  const root = path.dirname(userfunc);
  if (path.basename(userfunc) !== "userfunc") return;
  if (process.cwd() === "/") {
    // A container's, which is not ours to write to.
    const work = path.join(userfunc, ".work");
    for (const name of ["secrets", "configs", "userfunc"]) {
      fs.mkdirSync(path.join(work, name), { recursive: true });
      if (fs.existsSync(path.join(root, name))) linkEntries(path.join(root, name), path.join(work, name));
    }
    process.chdir(work);
  } else if (fs.realpathSync(root) !== process.cwd()) {
    return;
  }
  linkEntries(folder, ".");
}

/**
 * Gives folder a link to each entry of source that it lacks.
 * @param {string} source
 * @param {string} folder
 */
function linkEntries(source, folder) {
  for (const entry of fs.readdirSync(source, { withFileTypes: true })) {
    const [target, link] = [path.join(source, entry.name), path.join(folder, entry.name)];
    const present = fs.lstatSync(link, { throwIfNoEntry: false });
    if (!present && entry.name !== ".work") fs.symlinkSync(target, link);
    else if (present?.isDirectory() && entry.isDirectory()) linkEntries(target, link);
  }
}

/**
 * Says what went wrong, cause first, since the loader keeps only the start of a message.
 * @param {unknown} error
 */
function describe(error) {
  if (!(error instanceof Error)) return `the code threw ${inspect(error, { breakLength: Infinity })}`;
  const cause = error.cause instanceof Error ? `: ${error.cause.message}` : "";
  const text = `${error.name}: ${error.message.split("\nRequire stack:")[0]}${cause}`;
  try {
    // Node keeps the place of an ES module's syntax error to itself, until a script throws it.
    runInNewContext("throw error", { error });
  } catch {
    // It is in the stack now.
  }
  // A syntax error's place is the first line of its stack. Any other's is in a frame.
  const places = String(error.stack).matchAll(/^(?: +at (?:async |.*? \()?)?((?:file:\/)?\/.*?):(\d+)(?::\d+\)?)?$/gm);
  const place = [...places].find(([, file]) => file !== __filename);
  return place ? `${text} (${path.basename(place[1])}, line ${place[2]})` : text;
}

// Calling: what the function may return.

/** @type {AsyncLocalStorage<(error: unknown) => void>} */
const onFailure = new AsyncLocalStorage();

/**
 * Runs job, and also fails if a callback that it has started throws. That would end a script, but
 * here other requests are running.
 * @template T
 * @param {() => Promise<T>} job
 * @returns {Promise<T>}
 */
function guard(job) {
  return new Promise((resolve, reject) => {
    let settled = false;
    /** @param {unknown} error */
    const fail = (error) => {
      if (settled) console.error(error);
      settled = true;
      reject(error);
    };
    onFailure.run(fail, job).then((result) => {
      settled = true;
      resolve(result);
    }, fail);
  });
}

/**
 * Sends what a function returned.
 * @param {any} result
 * @param {http.ServerResponse} response
 */
async function send(result, response) {
  const bare = isPart(result) || isStream(result);
  if (!bare && !["status", "headers", "body"].some((key) => key in Object(result))) {
    throw new TypeError(`a function must return a string, bytes, a stream or {status, headers, body}, not ${typeof result}`);
  }
  const { status = 200, headers = {}, body } = bare ? { body: result } : result;
  if (!Number.isInteger(status) || status < 200 || status > 599) {
    throw new TypeError(`a status must be a number from 200 to 599, not ${inspect(status)}`);
  }
  for (const [name, value] of Symbol.iterator in headers ? headers : Object.entries(headers)) {
    if (!FRAMING.includes(name.toLowerCase())) response.appendHeader(name, value);
  }
  if (isStream(body)) await stream(response, status, body);
  else if (isPart(body ?? "")) reply(response, status, body ?? "");
  else reply(response, status, JSON.stringify(body), "application/json");
}

/**
 * @param {unknown} value
 * @returns {value is Part}
 */
function isPart(value) {
  return typeof value === "string" || value instanceof Uint8Array;
}

/**
 * @param {any} value
 * @returns {boolean}
 */
function isStream(value) {
  return Boolean(value?.[Symbol.asyncIterator] || (value?.[Symbol.iterator] && value.next));
}

/**
 * Sends each part as it comes. The head waits for the first, so that can still fail.
 * @param {http.ServerResponse} response
 * @param {number} status
 * @param {AsyncIterable<unknown> & {destroy?: () => void}} parts
 */
async function stream(response, status, parts) {
  const hasBody = response.req.method !== "HEAD" && status !== 204 && status !== 304;
  response.once("close", () => parts.destroy?.()); // A Readable may be waiting for its next part.
  for await (const part of parts) {
    if (!isPart(part)) throw new TypeError(`a stream must yield strings or bytes, not ${typeof part}`);
    if (!response.headersSent) setHead(response, status, typeOf(part));
    if (!hasBody || response.destroyed) break;
    // Waiting for the write holds back a fast stream, and gives other requests a turn.
    await new Promise((resolve) => {
      response.once("close", resolve).write(part, () => {
        response.off("close", resolve);
        setImmediate(resolve);
      });
    });
  }
  if (!response.headersSent) setHead(response, status, TEXT);
  response.end();
}

/** @param {Part} part */
function typeOf(part) {
  return typeof part === "string" ? TEXT : "application/octet-stream";
}

/**
 * @param {http.ServerResponse} response
 * @param {number} status
 * @param {string} type The Content-Type, unless there is one.
 */
function setHead(response, status, type) {
  response.statusCode = status;
  if (status !== 204 && status !== 304 && !response.hasHeader("Content-Type")) response.setHeader("Content-Type", type);
  if (stopping) response.setHeader("Connection", "close");
}

/**
 * @param {http.ServerResponse} response
 * @param {number} status
 * @param {Part} body
 */
function reply(response, status, body, type = typeOf(body)) {
  setHead(response, status, type);
  if (status !== 204 && status !== 304) response.setHeader("Content-Length", Buffer.byteLength(body));
  response.end(Buffer.from(body)); // With a string, Node would encode the head as it does the body.
}

// Serving: HTTP, and stopping.

/** @type {Handler | undefined} */
let handler;
let claimed = false; // Never undone: even a load that failed may have run some of its code.
let running = 0;
let stopping = false;

/**
 * Loads the function, if this is the first valid request to.
 * @param {Buffer} body
 * @returns {Promise<[number, string]>}
 */
async function specialize(body) {
  let fields;
  try {
    fields = JSON.parse(body.toString());
  } catch {
    // It is refused below.
  }
  const [code, entryPoint] = [fields?.filepath, fields?.functionName ?? ""];
  if (typeof code !== "string" || typeof entryPoint !== "string") return [400, "the body must be JSON with a filepath\n"];
  if (claimed) return [400, "already specialized\n"];
  claimed = true;
  Object.assign(process.env, fields.env);
  try {
    handler = await guard(() => load(path.resolve(code), entryPoint));
    return [200, ""];
  } catch (error) {
    // It is not logged: it may quote a secret, which only the loader can take out.
    return [500, describe(error)];
  }
}

/**
 * Returns a request's body, or undefined if it is too large.
 * @param {http.IncomingMessage} request
 * @returns {Promise<Buffer | undefined>}
 */
async function readBody(request) {
  if (Number(request.headers["content-length"]) > MAX_BODY) return undefined;
  const parts = [];
  let size = 0;
  for await (const part of request.iterator({ destroyOnReturn: false })) {
    if ((size += part.length) > MAX_BODY) return undefined;
    parts.push(part);
  }
  return Buffer.concat(parts);
}

/**
 * Answers one request.
 * @param {http.IncomingMessage} request
 * @param {http.ServerResponse} response
 */
async function answer(request, response) {
  const { method = "", url = "", headers } = request;
  const [pathname] = url.split("?", 1);
  const body = await readBody(request);
  if (!body) {
    reply(response.setHeader("Connection", "close"), 413, `the body is larger than ${MAX_BODY} bytes\n`);
  } else if (method === "POST" && pathname === "/v2/specialize") {
    // Without the header, the loader takes it that "env" was ignored.
    reply(response.setHeader("Poolmgr-Env", "1"), ...(await specialize(body)));
  } else if (!handler) {
    reply(response, 503, "no function is loaded\n");
  } else {
    const call = handler;
    const query = Object.fromEntries(new URLSearchParams(url.slice(pathname.length)));
    await guard(async () => send(await call({ method, path: pathname, query, headers, body }), response));
  }
}

/**
 * Answers a request that has failed.
 * @param {http.ServerResponse} response
 * @param {unknown} error
 */
function answerFailure(response, error) {
  if (!response.destroyed || !["ECONNRESET", "ERR_STREAM_PREMATURE_CLOSE"].includes(Object(error).code)) {
    console.error(error);
  }
  if (response.headersSent) {
    response.destroy(); // With no last chunk, which tells the client.
    return;
  }
  for (const name of response.getHeaderNames()) response.removeHeader(name);
  reply(response, 500, "the function failed\n");
}

/** Ends the process, without waiting for connections or for the function's own timers. */
function exitIfIdle() {
  if (stopping && running === 0) exit(0);
}

function main() {
  // The host has the timeouts. Node's would close connections that a proxy is about to use again.
  const options = { keepAliveTimeout: 0, requestTimeout: 0, headersTimeout: 0, maxHeaderSize: 1 << 20, requireHostHeader: false };
  const server = http.createServer(options, async (request, response) => {
    running++;
    const closed = new Promise((resolve) => response.once("close", resolve));
    await answer(request, response).catch((error) => answerFailure(response, error));
    await closed;
    running--;
    exitIfIdle();
  });

  // The first process of a container ignores signals that it does not handle.
  for (const signal of ["SIGTERM", "SIGINT"]) {
    process.on(signal, () => {
      stopping = true;
      // The close of an HTTP server would also cut answers that are ended but not yet sent.
      require("node:net").Server.prototype.close.call(server);
      setImmediate(exitIfIdle); // After the function's own listeners.
    });
  }
  process.exit = /** @type {typeof exit} */ (
    (/** @type {number | undefined} */ status) => {
      if (claimed && !handler) throw new Error(`the code called process.exit(${status ?? ""})`);
      if (!stopping) exit(status); // A listener for the signal must not cut the requests.
    }
  );

  server.listen(Number(process.env.RUNTIME_PORT ?? 8888), process.env.RUNTIME_HOST || undefined, () => {
    process.on("uncaughtException", (error) => (onFailure.getStore() ?? console.error)(error));
    console.log("listening on port " + Object(server.address()).port);
  });
}

main();
