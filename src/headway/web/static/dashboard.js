// Draws the server's snapshot. The charts are bare SVG, because the browser often shares its
// cores with the model.

import { ownIds } from "./chat.js";
import { $, ask, element, showTrouble } from "./common.js";

const REFRESH_MS = 1000;

const box = (kind, ...children) => element("div", { class: kind }, ...children);
const text = (kind, ...children) => element("span", { class: kind }, ...children);
const heading = (title, ...rest) => box("heading", element("h2", {}, title), ...rest);
const colour = (name) => `--colour: var(--${name}, var(--limit));`;
const meter = (share) => box("meter", element("i", { style: `width: ${100 * share}%` }));

function limit({ name, share, value, of, binds }) {
  return box(
    `card limit ${binds ? "binds" : ""}`,
    heading(name, binds ? text("tag", "binds now") : ""),
    text("value", value),
    text("hint", of),
    meter(share),
  );
}

function request({ id, tenant, tokens, state, spans, end }) {
  const marks = spans.map(([name, from, to]) => {
    const place = `left: ${100 * from}%; width: ${100 * (to - from)}%`;
    return element("i", { class: name, style: colour(name) + place });
  });
  if (end) marks.push(element("i", { class: "end", style: `${colour(state)}left: ${100 * end}%` }));
  const own = ownIds.has(id);
  return box(
    `request ${own ? "own" : ""}`,
    text("", element("bdi", {}, own ? "you" : tenant), text("tokens", tokens)),
    box("track", ...marks),
    text("state", state),
  );
}

function paths({ colour: name, style, points }, top) {
  let line = "";
  let dots = "";
  points.forEach((value, x) => {
    if (value === null) return;
    const [at, joined] = [`${x} ${(1 - value / top).toFixed(3)}`, (points[x - 1] ?? null) !== null];
    line += (joined ? "L" : "M") + at;
    if (!joined && (points[x + 1] ?? null) === null) dots += `M${at}h0`;
  });
  if (style === "area") line = `M0 1L${line.slice(1)}V1`;
  const path = (kind, d) => element("path", { class: kind, style: colour(name), d });
  return [path(style, line), path("dots", dots)];
}

function series({ title, value, note, lines, top }) {
  const width = lines[0].points.length - 1;
  const svg = element(
    "svg",
    { viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none", role: "img", "aria-label": title },
    element("path", { class: "grid", d: `M0 0H${width}M0 .5H${width}M0 1H${width}` }),
    ...lines.flatMap((line) => paths(line, top)),
  );
  const ticks = [top, top / 2, 0].map((tick) => text("", tick.toLocaleString("en")));
  const keys = lines.map((line) => element("span", { style: colour(line.colour) }, line.name));
  const below = box("axis", text("", `${width + 1} s ago`), box("legend", ...keys), text("", "now"));
  return box(
    "card series",
    heading(title, text("", text("value", value), text("hint", note))),
    box("plot", box("axis", ...ticks), svg, below),
  );
}

const share = (row) =>
  box("share", element("bdi", { title: row.name }, row.name), meter(row.share), text("", row.text));

function replica({ model, replica, node, pid, limits, throughput, shown }) {
  const cell = (kind, ...children) => element("td", { class: kind }, ...children);
  const link = element("a", { href: `#${replica}` }, replica);
  return element(
    "tr",
    shown ? { "aria-current": "true" } : {},
    cell("name", element("bdi", { title: model }, model)),
    cell("", link),
    cell("where", `${node}, process ${pid}`),
    ...limits.map(({ share, value, binds }) => cell(binds ? "gauge binds" : "gauge", value, meter(share))),
    cell("rate", throughput),
  );
}

const drawn = new Map();

/** Leaves a part alone if nothing in it has changed. */
function fill(selector, items, draw) {
  const now = JSON.stringify(items);
  if (drawn.get(selector) !== now) $(selector).replaceChildren(...items.map(draw));
  drawn.set(selector, now);
}

function draw({ model, failure, limits, timeline, charts, tenants, refusals, fleet }) {
  showTrouble(failure);
  $("#fleet").hidden = !fleet;
  fill("#fleet tbody", fleet ?? [], replica);
  $("#model").textContent = model;
  $("#since").textContent = `${timeline.seconds} s ago`;
  $("#hidden").textContent = timeline.hidden ? `${timeline.hidden} more not shown` : "";
  fill("#limits", limits, limit);
  fill("#timeline", timeline.rows, request);
  fill("#series", charts, series);
  fill("#tenants", tenants, share);
  fill("#refusals", refusals, share);
}

for (;;) {
  try {
    const shown = new URLSearchParams({ replica: location.hash.slice(1) });
    if (!document.hidden) draw(await (await ask(`dashboard/state?${shown}`)).json());
  } catch (error) {
    showTrouble(`${error.message} What is shown may be out of date.`);
  }
  await new Promise((resolve) => setTimeout((window.onhashchange = resolve), REFRESH_MS));
}
