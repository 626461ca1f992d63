// Reads the scope's server-sent events. EventSource would hide the status and the reason of a refusal.

const RETRY_MS = 400;
const QUIET_RETRIES = 5;
const NONCE_DIGITS = 16; // The part of a pass that is no secret.

const hex = (bytes) => Array.from(new Uint8Array(bytes), (byte) => byte.toString(16).padStart(2, "0")).join("");
const randomId = () => hex(crypto.getRandomValues(new Uint8Array(16)));

/** The server holds the scope for this tab while it reloads. */
const tab = (sessionStorage.tab ??= randomId());

/** The page's own URL may hold a key, and fetch refuses one that does. The browser sends the key anyway. */
const endpoint = (name, query) => new URL(`scope/${name}?${query}`, location.origin + location.pathname);

/** What the token was traded for. It outlives the server, so it stays out of the page's URL. */
let pass = null;

const pause = () => new Promise((resolve) => setTimeout(resolve, RETRY_MS));

/** Calls `onFrame` for each run, and `onState` with what to tell the user, until `signal` aborts. */
export async function watch(query, signal, listeners) {
  listeners.onState("Opening the scope…");
  while (!signal.aborted) {
    try {
      if (await read(query, signal, listeners)) return;
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof TypeError)) throw error; // TypeError is how fetch reports a lost connection.
      listeners.onState("The server has stopped. Trying again…");
    }
    await pause();
  }
}

/** Returns whether the server has refused for good. */
async function read(query, signal, { onFrame, onState, onOpen }) {
  const response = await connect(query, signal, onState);
  if (!response.ok) {
    onState(await response.text());
    return true;
  }
  onOpen();
  for await (const line of lines(response.body)) {
    if (signal.aborted) break;
    if (line.startsWith("data: ")) onFrame(JSON.parse(line.slice("data: ".length)));
    else if (line.startsWith(": ")) onState(line.replace(/^: !?/, ""));
    if (line.startsWith(": !")) return true;
  }
  return false;
}

/** The server takes a moment to notice that our previous stream has gone, so the first refusals mean nothing. */
async function connect(query, signal, onState) {
  for (let attempt = 0; ; attempt++) {
    const asked = new URLSearchParams(query);
    if (asked.get("token")) {
      const response = pass ? null : await fetch(endpoint("pass", `token=${asked.get("token")}`), { signal });
      if (response && !response.ok) return response;
      pass ??= await response.text();
      asked.set("token", pass);
    }
    if (await knowsPass(signal)) {
      const response = await fetch(endpoint("stream", `${asked}&progress=1&tab=${tab}`), { signal });
      if (response.status !== 503) return response;
      if (attempt >= QUIET_RETRIES) onState("Another reader has the scope. Waiting for it to close…");
    } else {
      onState("This server does not know the page's token. Open the URL that it printed.");
    }
    await pause();
  }
}

/** Once our server has stopped, another user's may take its port, and must not be given the pass. */
async function knowsPass(signal) {
  if (!pass || !isSecureContext) return true; // Only a page from another machine cannot hash.
  const asked = new URLSearchParams({ nonce: pass.slice(0, NONCE_DIGITS), challenge: randomId() });
  const proof = await (await fetch(endpoint("proof", asked), { signal })).text();
  const expected = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(`${pass} ${asked.get("challenge")}`));
  return proof === hex(expected);
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const found = chunk.value.split("\n");
    found[0] = partial + found[0];
    partial = found.pop();
    yield* found;
  }
}
