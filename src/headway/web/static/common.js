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

export function showTrouble(message) {
  $("#trouble").textContent = message ?? "";
  $("#trouble").hidden = !message;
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

/** Posts if there is a body. Throws an error that a person can read. */
export async function ask(path, body, signal) {
  if (unlock.dataset.needed && !sessionStorage.getItem("key")) await askForKey("");
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}` };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const reply = await fetch(path, { headers, signal, ...post }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server does not answer.");
  });
  if (reply.status === 401) {
    sessionStorage.removeItem("key");
    await askForKey("That key was refused.");
    return ask(path, body, signal);
  }
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${reply.status}.`);
}
