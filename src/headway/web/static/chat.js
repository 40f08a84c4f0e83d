// The chat box. It uses the same routes as any other client.

import { $, ask, askJson, element } from "./common.js";

const MOST_TOKENS = 512;
const [turns, input, sendButton, stopButton] = ["#turns", "#message", "#send", "#stop"].map((id) => $(id));

const ownIds = [];
/** The messages that the model still sees, each with its bubble. */
let conversation = [];
let running = null;
/** The data URLs of the images for the next message. */
let attached = [];

export const isOwn = (id) => ownIds.some((own) => id.includes(own));

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let part = await read(); !part.done; part = await read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 2;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

const paragraph = (kind, text = "") => element("p", { class: kind }, text);
const messagesOf = (entries) => entries.map(({ role, content }) => ({ role, content }));

/** The latest exchanges that leave room in the model's context for `asked` and a reply. */
async function thatFit(model, asked, signal) {
  for (let kept = conversation; kept.length; kept = kept.slice(2)) {
    const body = { model, messages: messagesOf([...kept, asked]) };
    const { count, max_model_len: context } = await askJson("tokenize", { body, signal });
    if (count + Math.min(MOST_TOKENS, context / 4) <= context) return kept;
  }
  return [];
}

function forgetAllBut(kept, before) {
  const dropped = conversation.slice(0, conversation.length - kept.length);
  conversation = kept;
  if (!dropped.length) return;
  for (const { bubble } of dropped) bubble.classList.add("forgotten");
  const note = "The context is full, so the model no longer sees the faded messages.";
  following(() => before.before(paragraph("note", note)));
}

/** Fills the bubbles, and returns a note if the reply was cut. */
async function readReply(reply, thinking, answer) {
  let [finish, tokens] = [null, 0];
  for await (const { error, choices, usage } of events(reply)) {
    if (error) throw new Error(error.message);
    const delta = choices[0]?.delta ?? {};
    following(() => {
      if (delta.reasoning_content) thinking.append(delta.reasoning_content);
      if (delta.content) answer.append(delta.content);
    });
    finish ??= choices[0]?.finish_reason;
    tokens = usage?.completion_tokens ?? tokens;
  }
  if (!finish) throw new Error("The connection was lost.");
  if (finish !== "length") return answer.textContent ? "" : "The model's reply was empty.";
  if (tokens < MOST_TOKENS) return "Cut off: the reply filled the model's context.";
  return `Cut off at this page's limit of ${MOST_TOKENS} tokens.`;
}

function attach(urls) {
  attached = urls;
  $("#attach").textContent = urls.length ? `${urls.length} attached` : "Image";
}

function dataUrl(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
}

async function attachFiles(files) {
  const urls = await Promise.all([...files].map(dataUrl));
  attach([...attached, ...urls]);
}

function question(text, urls) {
  const bubble = paragraph("turn user", text);
  bubble.prepend(...urls.map((src) => element("img", { src, alt: "An attached image" })));
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: urls.length ? [...images, { type: "text", text }] : text, bubble };
}

async function send(content, signal) {
  const asked = question(content, attached);
  attach([]);
  const [thinking, answer] = [paragraph("thinking"), paragraph("turn assistant")];
  turns.append(asked.bubble, thinking, answer);
  turns.scrollTop = turns.scrollHeight;
  // With an id of its own choosing, the page can mark a request that is still in the queue.
  const id = `page-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
  ownIds.push(id);
  const model = $("#chat").dataset.model || undefined;
  const begun = () => Boolean(thinking.textContent || answer.textContent);
  let ending;
  try {
    const kept = await thatFit(model, asked, signal);
    const body = {
      model,
      messages: messagesOf([...kept, asked]),
      max_tokens: MOST_TOKENS,
      stream: true,
      stream_options: { include_usage: true },
    };
    const reply = await ask("v1/chat/completions", { body, signal, headers: { "X-Request-Id": id } });
    forgetAllBut(kept, asked.bubble);
    ending = paragraph("note", await readReply(reply, thinking, answer));
  } catch (error) {
    const problem = begun() ? `Cut off. ${error.message}` : error.message;
    ending = signal.aborted ? paragraph("note", "Stopped.") : paragraph("problem", problem);
  }
  if (!answer.isConnected) return; // The chat was cleared.
  following(() => {
    if (ending.textContent) turns.append(ending);
    if (answer.textContent) {
      conversation.push(asked, { role: "assistant", content: answer.textContent, bubble: answer });
      return;
    }
    answer.remove();
    if (input.value || begun()) asked.bubble.classList.add("forgotten");
    else asked.bubble.remove();
    input.value ||= content;
  });
}

function setRunning(controller) {
  running = controller;
  sendButton.disabled = Boolean(controller);
  stopButton.hidden = !controller;
}

$("#chat form").onsubmit = async (event) => {
  event.preventDefault();
  const content = input.value;
  input.value = "";
  setRunning(new AbortController());
  await send(content, running.signal);
  setRunning(null);
};

// A message that is refused at once is back in the box in time for a double click's second half.
sendButton.onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};

$("#attach").onclick = () => $("#images").click();

$("#images").onchange = async ({ target }) => {
  await attachFiles(target.files);
  target.value = "";
};

input.onpaste = ({ clipboardData }) => {
  if (!$("#attach").hidden) attachFiles(clipboardData.files);
};

stopButton.onclick = () => running?.abort();

$("#forget").onclick = () => {
  running?.abort();
  conversation = [];
  attach([]);
  turns.replaceChildren();
};
