// The calls that the page makes. Their addresses are relative, so that it also works under a proxy's prefix.

import { apiKey } from "./key.js";

const STATUS_TIMEOUT_MS = 10_000;
const RENDER_TIMEOUT_MS = 60_000;
const UNREACHABLE = "The server does not answer. Check that it is still running.";
const BROKEN_OFF = "The connection broke before the answer ended.";

export class ApiError extends Error {
  // `status` is 0 without a response. `details` is the server's error object.
  constructor(message, status = 0, details = {}) {
    super(message);
    this.status = status;
    this.details = details;
  }
}

// Reads a route that describes the server, or one of its models.
export async function fetchStatus(path, model) {
  const query = model ? `?${new URLSearchParams({ model })}` : "";
  return (await call(path + query, { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) })).json();
}

export async function render(items) {
  const options = { method: "POST", body: JSON.stringify({ items }), signal: AbortSignal.timeout(RENDER_TIMEOUT_MS) };
  return (await (await call("webui/render", options)).json()).results;
}

// Yields each chunk of a chat completion.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, timings_per_token: true, return_progress: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(BROKEN_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, response.status, chunk.error);
      yield chunk;
    }
  }
}

async function call(path, options) {
  const key = apiKey();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError(UNREACHABLE);
  });
  if (response.ok) return response;
  const details = (await response.json().catch(() => null))?.error ?? {};
  throw new ApiError(details.message ?? `The server answered ${response.status}.`, response.status, details);
}
