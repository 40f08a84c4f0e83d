// Shows a view's result. The server sends Plotly figures whose colours are names from base.css.

import { $, element } from "./common.js";

const CONFIG = { responsive: true, displayModeBar: false, doubleClick: false };

function themed(figure) {
  const style = getComputedStyle(document.body);
  const json = JSON.stringify(figure).replace(/"(--[a-z]+)"/g, (_, name) =>
    JSON.stringify(style.getPropertyValue(name).trim()),
  );
  const { data, layout } = JSON.parse(json);
  layout.font.family = style.fontFamily;
  return { data, layout, config: CONFIG };
}

function headline({ label, value, note }) {
  return element(
    "div",
    { class: "card" },
    element("div", { class: "label" }, label),
    element("div", { class: "value" }, value),
    element("p", { class: "hint" }, note),
  );
}

function emptyCard() {
  const heading = element("div", { class: "heading" }, element("h2", {}));
  heading.append(element("div", { class: "tags" }));
  const parts = [element("p", { class: "reading" }), element("div", { class: "chart" })];
  return element("section", {}, heading, ...parts);
}

export function showResult({ headlines, plots }) {
  $("#figures").replaceChildren(...headlines.map(headline));
  const cards = $("#plots").children;
  for (const spare of [...cards].slice(plots.length)) {
    Plotly.purge($(".chart", spare));
    spare.remove();
  }
  const fresh = plots.map(({ title, tags, reading, wide, figure }, index) => {
    const card = cards[index] ?? $("#plots").appendChild(emptyCard());
    card.className = `card ${wide ? "wide" : ""}`;
    $("h2", card).textContent = title;
    $(".reading", card).textContent = reading;
    $(".tags", card).replaceChildren(...tags.map((t) => element("span", { class: `tag ${t}` }, t)));
    $(".chart", card).style.height = `${figure.layout.height}px`;
    return [$(".chart", card), themed(figure)];
  });
  for (const [chart, figure] of fresh) {
    const drawing = JSON.stringify([figure, chart.clientWidth]);
    if (chart.drawing !== drawing) Plotly.react(chart, figure);
    chart.drawing = drawing;
  }
}
