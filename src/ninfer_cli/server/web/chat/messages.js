// The turns of a chat that are shown, as OpenAI's messages: for a request, and for an export.

const EXPORT_VERSION = 1;

// Some templates refuse an empty answer or two questions in a row, so an unanswered question joins the next.
export function requestMessages(chat) {
  const turns = [];
  for (const turn of shown(chat)) {
    const open = turns.at(-1)?.answer.text === "" ? turns.pop() : { text: "", files: [] };
    const text = [open.text, turn.text].filter(Boolean).join("\n\n");
    turns.push({ ...turn, text, files: [...open.files, ...turn.files] });
  }
  return messagesOf(chat, turns);
}

// About the size of the request, without reading its files.
export function requestBytes(chat) {
  const texts = new Blob(shown(chat).flatMap(({ text, answer }) => [text, answer.text, answer.reasoning]));
  const files = shown(chat).flatMap((turn) => turn.files);
  return files.reduce((sum, { id }) => sum + (chat.blobs.get(id).size * 4) / 3, texts.size);
}

// The format of the terminal's /save. A draft is its last message.
export async function exportOf(chat) {
  const messages = await messagesOf(chat, shown(chat));
  if (chat.hasDraft) messages.push({ role: "user", content: await contentOf(chat, chat.draft) });
  const document = { schema_version: EXPORT_VERSION, messages };
  return new Blob([JSON.stringify(document, null, 2)], { type: "application/json" });
}

function shown(chat) {
  return chat.path.map((index) => chat.turns[index]);
}

async function messagesOf(chat, turns) {
  const messages = chat.system.trim() ? [{ role: "system", content: chat.system }] : [];
  for (const turn of turns) {
    const { text, reasoning } = turn.answer;
    messages.push({ role: "user", content: await contentOf(chat, turn) });
    const thought = reasoning && { reasoning_content: reasoning };
    if (text || thought) messages.push({ role: "assistant", content: text, ...thought });
  }
  return messages;
}

async function contentOf(chat, { text, files }) {
  if (!files.length) return text;
  const parts = await Promise.all(files.map((file) => part(file, chat.blobs.get(file.id))));
  return text ? [...parts, { type: "text", text }] : parts;
}

function part({ name, kind }, blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: `${kind}_url`, [`${kind}_url`]: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${name} cannot be read. Attach it again.`));
    reader.readAsDataURL(blob);
  });
}
