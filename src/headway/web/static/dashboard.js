// Draws the server's snapshot. The charts are bare SVG, because the browser often shares its
// cores with the model.

import { isOwn } from "./chat.js";
import { $, askJson, element, showTrouble, update } from "./common.js";

const REFRESH_MS = 1000;
const PATIENCE_SECONDS = 3;
// Once the notice is up, a slow answer is better than none.
const LONG_PATIENCE_SECONDS = 15;

const box = (kind, ...children) => element("div", { class: kind }, ...children);
const text = (kind, ...children) => element("span", { class: kind }, ...children);
const heading = (title, ...rest) => box("heading", element("h2", {}, title), ...rest);
const colour = (name) => `--colour: var(--${name}, var(--limit));`;
const meter = (share) => box("meter", element("i", { style: `width: ${100 * share}%` }));

function limit({ name, share, value, of, note, binds }) {
  return box(
    `card limit ${binds ? "binds" : ""}`,
    heading(name, binds ? text("tag", "binds now") : ""),
    text("value", value),
    text("hint", of),
    meter(share),
    box("hint note", note),
  );
}

function capacity({ share, value, of, note }) {
  return box(
    `card ${share >= 1 ? "full" : ""}`,
    heading("Headroom", text("tag", "estimated")),
    text("value", value),
    text("hint", of),
    meter(share),
    box("hint note", note),
  );
}

function request({ id, tenant, tokens, state, cause, spans, ends }) {
  const marks = spans.map(([name, from, to]) => {
    const place = `left: ${100 * from}%; width: ${100 * (to - from)}%`;
    return element("i", { class: name, style: colour(name) + place });
  });
  for (const end of ends) {
    marks.push(element("i", { class: "end", style: `${colour(state)}left: ${100 * end}%` }));
  }
  const own = isOwn(id);
  return box(
    `request ${own ? "own" : ""}`,
    element("bdi", {}, own ? "you" : tenant),
    text("tokens", tokens),
    box("track", ...marks),
    text("outcome", text("state", state), cause ? text("cause", cause) : ""),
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
  box("share", element("bdi", {}, row.name), meter(row.share), text("", row.text));

const cell = (kind, ...children) => element("td", { class: kind }, ...children);
const gauge = ({ name, share, value, binds }) =>
  element("td", { class: binds ? "gauge binds" : "gauge", "data-name": name }, value, meter(share));

function localModel({ model, link, task, place, limits, throughput, shown }) {
  return element(
    "tr",
    shown ? { "aria-current": "true" } : {},
    cell("name", element("a", { href: `#${link}` }, element("bdi", {}, model))),
    cell("id", task),
    cell("where", place),
    ...limits.map(gauge),
    cell("rate", throughput),
  );
}

function replica({ model, replica, node, pid, limits, throughput, trouble, shown }) {
  const figures = trouble
    ? [element("td", { class: "down", colspan: 5 }, trouble)]
    : [...limits.map(gauge), cell("rate", throughput)];
  return element(
    "tr",
    shown ? { "aria-current": "true" } : {},
    cell("name", element("bdi", {}, model)),
    cell("id", replica ? element("a", { href: `#${replica}` }, replica) : ""),
    cell("where", node ? `${node}, process ${pid}` : ""),
    ...figures,
  );
}

const drawn = new Map();

/** Leaves a part alone if nothing in it has changed. */
function fill(selector, items, draw) {
  const now = JSON.stringify(items);
  if (drawn.get(selector) !== now) update($(selector), items.map(draw));
  drawn.set(selector, now);
}

function draw(state) {
  const { model, failure, warning, headroom, limits, timeline, charts, tenants, refusals, fleet } = state;
  showTrouble([failure, warning].filter(Boolean).join(" "));
  $("main").className = failure ? "failed" : "";
  $("#fleet").hidden = !fleet;
  if (fleet) {
    $("#turns").dataset.empty = "Your request is highlighted in the timeline of the replica that takes it.";
    $("#refusals-scope").textContent = "of the whole fleet, since the start";
  }
  fill("#fleet tbody", fleet ?? [], replica);
  $("#models").hidden = !state.models;
  fill("#models tbody", state.models ?? [], localModel);
  update($("#model"), [new Text(model)]);
  $("#chat").dataset.model = state.chat_model ?? "";
  $("#attach").hidden = !state.chat_sees;
  $("#since").textContent = `${timeline.seconds} s ago`;
  $("#hidden").textContent = timeline.hidden ? `${timeline.hidden.toLocaleString("en")} more not shown` : "";
  fill("#headroom", headroom, capacity);
  fill("#limits", limits, limit);
  fill("#timeline", timeline.rows, request);
  fill("#series", charts, series);
  fill("#tenants", tenants, share);
  fill("#refusals", refusals, share);
}

let drawnAt = null;
let lost = false;

async function refresh() {
  const shown = new URLSearchParams({ replica: location.hash.slice(1) });
  try {
    const seconds = lost ? LONG_PATIENCE_SECONDS : PATIENCE_SECONDS;
    draw(await askJson(`dashboard/state?${shown}`, { seconds }));
    [drawnAt, lost] = [new Date(), false];
  } catch (error) {
    const age = drawnAt ? ` What is shown is out of date: it is from ${drawnAt.toLocaleTimeString()}.` : "";
    showTrouble(error.message + age);
    $("main").className = "stale";
    lost = true;
  }
}

for (;;) {
  // A hidden tab is not refreshed, so it must not look live when it comes back.
  if (document.hidden) $("main").className = "stale";
  else await refresh();
  await new Promise((resolve) => {
    window.onhashchange = document.onvisibilitychange = resolve;
    setTimeout(resolve, REFRESH_MS);
  });
}
