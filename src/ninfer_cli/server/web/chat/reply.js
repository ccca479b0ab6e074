// Asks the model to answer a chat's last turn, and takes the answer as it comes, whichever chat is open by then.

import { streamChat } from "../api.js";
import { chosenModel } from "../models.js";
import { server } from "../server.js";
import { requestSettings, settings } from "../settings.js";
import { changed, grew } from "./library.js";
import { requestBytes, requestMessages } from "./messages.js";

const ADVICE = {
  context_length_exceeded: "This chat no longer fits the model's context. Shorten the message, or start a new chat.",
  invalid_api_key: "The server refused the API key.",
};

export async function reply(chat) {
  const { answer } = chat.turns[chat.leaf];
  const controller = new AbortController();
  chat.running = { index: chat.leaf, controller, progress: null };
  chat.model = answer.model = chosenModel()?.id ?? "";
  chat.system = settings.system;
  chat.updated = Date.now();
  changed(chat);
  try {
    checkSize(chat);
    const request = { model: chat.model, ...requestSettings(), messages: await requestMessages(chat) };
    const sent = performance.now();
    for await (const chunk of streamChat(request, controller.signal)) {
      chat.running.progress = chunk.prompt_progress ?? chat.running.progress;
      take(answer, chunk, performance.now() - sent);
      grew(chat);
    }
    answer.ending ??= "stop";
  } catch (error) {
    answer.ending ??= controller.signal.aborted ? "stopped" : "failed";
    if (answer.ending === "failed") answer.error = ADVICE[error.details?.code] ?? error.message;
  }
  chat.running = null;
  changed(chat);
}

// Browsers show the refusal of a large body as a broken connection, so its size is checked here.
function checkSize(chat) {
  const { max_request_mib: mib } = server.capacity;
  if (requestBytes(chat) > mib * 2 ** 20) {
    throw new Error(`This chat would be over the server's ${mib} MiB. Attach less, or start a new chat.`);
  }
}

function take(answer, { choices, timings }, elapsedMs) {
  const { delta = {}, finish_reason: finish } = choices?.[0] ?? {};
  answer.ending = finish ?? answer.ending;
  answer.reasoning += delta.reasoning_content ?? "";
  answer.text += delta.content ?? "";
  if (!timings?.predicted_n) return;
  const { firstTokenMs = elapsedMs, thoughtMs = 0 } = answer.timings ?? {};
  answer.timings = {
    generated: timings.predicted_n,
    rate: timings.predicted_per_second,
    prompt: timings.prompt_n + timings.cache_n,
    cached: timings.cache_n,
    firstTokenMs,
    thoughtMs: delta.reasoning_content ? elapsedMs - firstTokenMs : thoughtMs,
  };
}
