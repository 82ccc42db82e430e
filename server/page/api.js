// Calls to the server, and the form that asks for its key. The key lives only in this tab's memory.
// Every path is relative, since a proxy may serve the page under a prefix.

import { $ } from "./dom.js";

let key = "";

export class ApiError extends Error {
  constructor(message, { code, status } = {}) {
    super(message);
    Object.assign(this, { code, status });
  }
}

export function onKey(then) {
  $("unlock").onsubmit = (event) => {
    event.preventDefault();
    key = $("key").value.trim();
    $("key").value = "";
    then();
  };
}

function showLock(isLocked) {
  if (isLocked) $("why").textContent = key ? "That key was refused. Enter another API key." : "This server needs an API key.";
  const hadFocus = $("unlock").contains(document.activeElement);
  $("unlock").hidden = !isLocked;
  if (isLocked) $("key").focus();
  else if (hadFocus) $("prompt").focus();
}

export async function call(path, body, signal) {
  const sent = key, headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { headers, signal, ...request }).catch(() => {
    throw new ApiError("The server does not answer.");
  });
  const { ok, status } = response;
  if (sent === key && (ok || status === 401)) showLock(!ok);
  if (ok) return response;
  const { message, code } = (await response.json().catch(() => null))?.error ?? {};
  throw new ApiError(status === 401 ? "The server needs its API key." : message ?? `The server answered ${status}.`, { code, status });
}

/** The events of a streamed reply. It throws unless the stream ends with [DONE]. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection ended before the reply did.");
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter((each) => each.startsWith("data: "))) {
      if (frame === "data: [DONE]") return;
      const event = JSON.parse(frame.slice(6));
      if (event.error) throw new ApiError(event.error.message, event.error);
      yield event;
    }
  }
}
