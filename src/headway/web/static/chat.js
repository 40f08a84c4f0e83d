// The chat box. It uses the same route as any other client.

import { $, ask, element } from "./common.js";

const MOST_TOKENS = 512;

export const ownIds = new Set();
let messages = [];
let running = null;

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function show(kind, text) {
  const made = element("p", { class: kind }, text);
  $("#turns").append(made);
  $("#turns").scrollTop = $("#turns").scrollHeight;
  return made;
}

async function send(content) {
  const conversation = messages;
  show("turn user", content);
  const answer = show("turn assistant", "");
  const asked = { role: "user", content };
  const body = {
    model: $("#model").textContent,
    messages: [...conversation, asked],
    stream: true,
    max_tokens: MOST_TOKENS,
  };
  try {
    for await (const event of events(await ask("v1/chat/completions", body, running.signal))) {
      if (event.error) throw new Error(event.error.message);
      ownIds.add(`${event.id}-0`);
      answer.append(event.choices[0]?.delta.content ?? "");
      $("#turns").scrollTop = $("#turns").scrollHeight;
    }
  } catch (error) {
    if (!running.signal.aborted) show("problem", error.message);
  }
  if (answer.textContent) {
    conversation.push(asked, { role: "assistant", content: answer.textContent });
  } else {
    answer.remove();
    $("#message").value ||= content;
  }
}

$("#chat form").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  const content = $("#message").value;
  $("#message").value = "";
  running = new AbortController();
  $("#send").textContent = "Stop";
  await send(content);
  running = null;
  $("#send").textContent = "Send";
};

$("#send").onclick = (event) => {
  if (!running) return;
  event.preventDefault();
  running.abort();
};

$("#message").onkeydown = (event) => {
  if (running && event.key === "Enter") event.preventDefault();
};

$("#forget").onclick = () => {
  running?.abort();
  messages = [];
  $("#turns").replaceChildren();
};
