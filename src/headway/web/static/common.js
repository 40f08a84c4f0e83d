// Building elements, and asking the server with its key.

export const $ = (selector, root = document) => root.querySelector(selector);

/** Children that are strings become text, never markup. */
export function element(name, attributes, ...children) {
  const made = ["svg", "path"].includes(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

/** Makes `parent`'s children like `fresh` in place, so that a click, a focus or a selection survives. */
export function update(parent, fresh) {
  for (const spare of [...parent.childNodes].slice(fresh.length)) spare.remove();
  fresh.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) return parent.append(node);
    if (old.isEqualNode(node)) return;
    if (old.nodeName !== node.nodeName || !node.attributes) return old.replaceWith(node);
    for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) old.setAttribute(name, value);
    update(old, [...node.childNodes]);
  });
}

const title = document.title;

export function showTrouble(message) {
  // A screen reader says an alert again each time that it is set.
  if ($("#trouble").textContent !== (message ?? "")) $("#trouble").textContent = message ?? "";
  $("#trouble").hidden = !message;
  document.title = message ? `(!) ${title}` : title;
}

const unlock = $("#unlock");
let unlocking = null;

function askForKey(problem) {
  return (unlocking ??= new Promise((resolve) => {
    $(".problem", unlock).textContent = problem;
    unlock.hidden = false;
    $("#key").focus();
    unlock.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("key", $("#key").value.trim());
      unlock.reset();
      unlock.hidden = true;
      unlocking = null;
      resolve();
    };
  }));
}

const SILENCE = "The server does not answer.";

/** Posts if there is a body, and gives up after `seconds`. Throws an error that a person can read. */
export async function ask(path, options = {}) {
  const { body, seconds } = options;
  if (unlock.dataset.needed && !sessionStorage.getItem("key")) await askForKey("");
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}`, ...options.headers };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  // A frozen server keeps its connections open, so only a deadline shows it.
  const signal = seconds ? AbortSignal.timeout(1000 * seconds) : options.signal;
  const reply = await fetch(path, { headers, signal, ...post }).catch(() => {
    throw new Error(SILENCE);
  });
  if (reply.status === 401 || reply.status === 403) {
    sessionStorage.removeItem("key");
    await askForKey("That key was refused.");
    return ask(path, options);
  }
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${reply.status}.`);
}

export async function askJson(path, options) {
  const reply = await ask(path, options);
  return reply.json().catch(() => {
    throw new Error(SILENCE);
  });
}
