// Reads the scope's server-sent events. EventSource would hide the status and the reason of a refusal.

const RETRY_MS = 400;
const QUIET_RETRIES = 5;

/** Calls `onFrame` for each run, and `onState` with what to tell the user, until `signal` aborts. */
export async function watch(query, signal, { onFrame, onState }) {
  onState("Opening the scope. The first time, this compiles a plan…");
  try {
    const response = await connect(query, signal, onState);
    if (!response.ok) return onState(await response.text());
    onState("Waiting for the model to run…");
    for await (const data of events(response.body)) if (!signal.aborted) onFrame(JSON.parse(data));
  } catch (error) {
    if (signal.aborted) return;
    if (!(error instanceof TypeError)) throw error; // TypeError is how fetch reports a lost connection.
  }
  onState("The server has stopped.");
}

/** The server takes a moment to notice that our previous stream has gone, so the first refusals mean nothing. */
async function connect(query, signal, onState) {
  for (let attempt = 0; ; attempt++) {
    const response = await fetch(`scope/stream?${query}`, { signal });
    if (response.status !== 503) return response;
    if (attempt === QUIET_RETRIES) onState("Another reader has the scope. Waiting for it to close…");
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = chunk.value.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield line.slice("data: ".length);
  }
}
