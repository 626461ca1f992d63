// Reads the scope's server-sent events. EventSource would hide the status and the reason of a refusal.

const RETRY_MS = 400;
const QUIET_RETRIES = 5;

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
  const response = await connect(`${query}&progress=1`, signal, onState);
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
    const response = await fetch(`scope/stream?${query}`, { signal });
    if (response.status !== 503) return response;
    if (attempt === QUIET_RETRIES) onState("Another reader has the scope. Waiting for it to close…");
    await pause();
  }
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
