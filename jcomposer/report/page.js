// Draws each plot as it comes into view, and again when the controls change. Labels arrive escaped for Plotly.
"use strict";

const controls = document.getElementById("controls");
const { runs, charts } = JSON.parse(document.getElementById("curves")?.textContent ?? '{"runs": [], "charts": []}');

const CONFIG = {
  displaylogo: false,
  showSendToCloud: false,
  showTips: false,
  typesetMath: false,
  displayModeBar: matchMedia("(hover: hover)").matches && "hover",
  modeBarButtons: [["toImage", "resetScale2d"]],
};
const AXIS = { gridcolor: "#eef0f4", zeroline: false, title: { standoff: 6 } };
const TEMPLATE = {
  layout: {
    font: { family: "system-ui, sans-serif", size: 11, color: "#5d6877" },
    margin: { l: 48, r: 16, t: 12, b: 42 },
    hovermode: "closest",
    hoverlabel: { align: "left" },
    dragmode: CONFIG.displayModeBar && "zoom", // a finger must scroll the page
    xaxis: { ...AXIS, exponentformat: "B", tickangle: 0 },
    yaxis: { ...AXIS, exponentformat: "e", minexponent: 5, ticklabelstandoff: 3, automargin: true },
  },
};

function unpack([type, text]) {
  return new window[`${type}Array`](Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
}

// What the controls ask for, with the shown runs' places along the axis.
function readView() {
  const form = new FormData(controls);
  const axis = form.get("axis");
  const shown = new Map(form.getAll("run").map((run) => [+run, unpack(runs[run].axes[axis])]));
  const end = Math.max(0, ...Array.from(shown.values(), (places) => places.findLast(Number.isFinite) ?? 0));
  const [unit, size] = end > 10800 ? ["hours", 3600] : end > 300 ? ["minutes", 60] : ["seconds", 1];
  const isTime = axis.endsWith("time");
  return {
    axis,
    shown: new Map(Array.from(shown, ([run, places]) => [run, Array.from(places, (x) => (isTime ? x / size : x))])),
    xaxis: { title: { text: isTime ? `${axis} (${unit})` : axis }, rangemode: "tozero" },
    hoverX: isTime ? `%{x:,.4~r} ${unit}` : `%{x:,.0f} ${axis}`,
    log: form.has("log"),
    marks: form.has("marks"),
  };
}

function phaseMarks(run) {
  const changes = runs[run].methods.flatMap(({ label, spans }) =>
    spans.slice(1).map((span) => ({ x: view.shown.get(run)[span.rows[0]], text: `${label}: ${span.text}` })),
  );
  const texts = new Map();
  for (const { x, text } of changes) texts.set(x, `${texts.get(x) ?? runs[run].label}<br>${text}`);
  const [x, color] = [[...texts.keys()], runs[run].colour];
  const lines = { x: x.flatMap((at) => [at, at, null]), y: x.flatMap(() => [0, 1, null]), mode: "lines" };
  const handles = { x, y: x.map(() => 1), mode: "markers", hovertext: [...texts.values()], cliponaxis: false };
  return [
    { ...lines, yaxis: "y2", line: { color, width: 1, dash: "dot" }, opacity: 0.35, hoverinfo: "skip" },
    { ...handles, yaxis: "y2", marker: { color, symbol: "triangle-down", size: 6 }, hoverinfo: "text" },
  ];
}

// For the points of a trace that are not finite, and so cannot be drawn.
function crosses({ x, y, text }, color, hovertemplate) {
  const picked = (values) => values?.filter((_, at) => y[at] !== undefined && !Number.isFinite(y[at]));
  const trace = { x: picked(x), y: picked(y).fill(0.94), text: picked(text), yaxis: "y2", hovertemplate };
  return trace.x.length ? [{ ...trace, mode: "markers", marker: { color, symbol: "x", size: 8 } }] : [];
}

// Marks lie on a second axis from 0 to 1, so that they leave the values' range alone.
function chart(data, xaxis) {
  const isPositive = data.every((trace) => trace.yaxis || !trace.y.some((y) => y <= 0));
  const yaxis = { type: view.log && isPositive ? "log" : "linear" };
  const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  return { data, layout: { showlegend: false, xaxis, yaxis, yaxis2 } };
}

function curve(plot) {
  const [behind, front] = [[], []];
  for (const line of charts[plot.dataset.chart].lines.filter((line) => view.shown.has(line.run))) {
    const { label, colour: color } = runs[line.run];
    const trace = ({ rows, y }, what) => ({
      x: Array.from(unpack(rows), (row) => view.shown.get(line.run)[row]),
      y: Array.from(unpack(y)),
      mode: "lines",
      opacity: 0.85,
      line: { color, width: 1.5, simplify: false },
      hovertemplate: `${label}<br>${what} at ${view.hoverX}<extra></extra>`,
    });
    const points = trace(line, "%{y:.6~g}");
    const finite = points.y.map(Number.isFinite);
    // A line cannot show a point that has no neighbour.
    const size = finite.map((_, at) => (finite.length <= 30 || !(finite[at - 1] || finite[at + 1]) ? 5 : 0));
    const dots = { color, size, opacity: 1, line: { width: 0 } };
    if (size.includes(5)) Object.assign(points, { mode: "lines+markers", marker: dots });
    if (line.means) behind.push({ ...points, opacity: 0.4, line: { ...points.line, width: 1 } });
    front.push(line.means ? trace(line.means, "mean %{y:.4~g}") : points);
    front.push(...crosses(points, color, `${label}<br>not finite at ${view.hoverX}<extra></extra>`));
    if (view.marks && runs[line.run].methods.length) behind.push(...phaseMarks(line.run));
  }
  return chart([...behind, ...front], { ...view.xaxis });
}

// One point a key, so that the layer that is out of line shows without a look at each.
function overview(plot) {
  const keys = plot.closest(".grid").querySelectorAll(".key:not([hidden]) .plot");
  const members = Array.from(keys, (each) => charts[each.dataset.chart]);
  const data = [...view.shown.keys()].flatMap((run) => {
    const { label, colour: color } = runs[run];
    const lines = members.map((member) => member.lines.find((line) => line.run === run));
    const points = {
      x: members.map((_, at) => at + 1),
      y: lines.map((line) => line && unpack(line.y).at(-1)),
      text: members.map((member) => member.label),
      mode: "markers",
      marker: { color, size: 5 },
      hovertemplate: `${label}<br>%{text}<br>%{y:.6~g}<extra></extra>`,
    };
    return [points, ...crosses(points, color, `${label}<br>%{text}<br>not finite<extra></extra>`)];
  });
  return chart(data, { title: { text: "keys, in the order below" }, range: [0, members.length + 1] });
}

function phases(plot) {
  const rows = [...view.shown.keys()].flatMap((run) => runs[run].methods.map((method) => ({ run, ...method })));
  const data = rows.map(({ run, label, spans }, row) => {
    const places = view.shown.get(run);
    return {
      type: "bar",
      orientation: "h",
      y: spans.map(() => row),
      base: spans.map((span) => places[span.rows[0]]),
      x: spans.map((span) => places[span.rows[1]] - places[span.rows[0]]),
      width: 0.46,
      text: spans.map((span) => span.text),
      textposition: "inside",
      insidetextanchor: "middle",
      textangle: 0,
      textfont: { color: "#1d2530" },
      marker: { color: runs[run].colour, opacity: spans.map((_, at) => (at % 2 ? 0.45 : 0.25)) },
      hovertext: spans.map((span) => `${label}: ${span.text}<br>steps ${span.start + 1} to ${span.end}`),
      hoverinfo: "text",
    };
  });
  const above = { xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", showarrow: false };
  const titles = rows.map(({ run, label }) => `${label} · ${runs[run].label}`);
  const annotations = titles.map((text, row) => ({ text, y: row - 0.23, ...above }));
  const yaxis = { visible: false, range: [rows.length - 0.6, -0.7], fixedrange: true };
  plot.style.height = `${60 + 44 * rows.length}px`;
  const look = { showlegend: false, barmode: "overlay", margin: { l: 12 }, uniformtext: { mode: "hide", minsize: 10 } };
  return { data, layout: { ...look, annotations, xaxis: { ...view.xaxis }, yaxis } };
}

function figure(plot) {
  return JSON.parse(plot.nextElementSibling.textContent);
}

const plots = document.querySelectorAll(".plot");
const [inView, current] = [new Set(), new Set()];
let view = controls && readView();
let timer;

function draw(plot) {
  current.add(plot);
  const { data, layout } = { curve, overview, phases, figure }[plot.dataset.kind](plot);
  const size = { width: plot.clientWidth, height: plot.clientHeight };
  Plotly.react(plot, data, { template: TEMPLATE, ...layout, ...size }, CONFIG);
}

// One plot a turn, so that the page answers in between.
function drawNext() {
  clearTimeout(timer);
  const plot = [...inView].find((each) => !current.has(each) && each.clientWidth);
  if (!plot) return;
  timer = setTimeout(drawNext);
  draw(plot);
}

function filterKeys() {
  const words = controls.elements.filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const group of document.querySelectorAll(".group")) {
    const keys = [...group.querySelectorAll(".key")];
    for (const key of keys) key.hidden = !words.every((word) => key.firstChild.textContent.toLowerCase().includes(word));
    const count = keys.filter((key) => !key.hidden).length;
    group.querySelector("small").textContent = words.length ? `${count} of ${keys.length}` : count;
    group.dataset.open ??= group.open;
    group.open = words.length > 0 || group.dataset.open === "true";
    group.hidden = !count;
    if (!words.length) delete group.dataset.open;
  }
}

function noteGaps() {
  const lacking = [...view.shown].filter(([, places]) => places.some(Number.isNaN)).map(([run]) => runs[run].name);
  const note = document.getElementById("gaps");
  note.textContent = `Steps with no record of ${view.axis} are not drawn, in: ${lacking.join(", ")}.`;
  note.hidden = !lacking.length;
}

const sight = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) inView[isIntersecting ? "add" : "delete"](target);
    drawNext();
  },
  { rootMargin: "200px" },
);
const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.layout?.width !== target.clientWidth) current.delete(target);
  timer = setTimeout(drawNext);
});
for (const plot of plots) for (const observer of [sight, sizes]) observer.observe(plot);
addEventListener("beforeprint", () => [...plots].filter((plot) => plot.checkVisibility()).forEach(draw));

controls?.addEventListener("submit", (event) => event.preventDefault());
controls?.addEventListener("input", ({ target }) => {
  const isFilter = target.name === "filter";
  if (isFilter) filterKeys();
  view = readView();
  noteGaps();
  for (const plot of plots) if (!isFilter || plot.dataset.kind === "overview") current.delete(plot);
  drawNext();
});

// A watched page loads itself again, unless the reader is busy with it, and comes back as it was left.
const choices = [...(controls?.elements ?? [])].filter((each) => each.name);
const folds = [...document.querySelectorAll("details")];
const nameOf = (each) => `${each.name ?? ""} ${(each.closest("label") ?? each.firstElementChild)?.textContent}`;
const titleOf = (fold) => fold.firstElementChild.firstChild.textContent.replace(/step [\d,]+$/, "");

function reloadWhenIdle() {
  const isZoomed = [...plots].some((plot) => plot.dataset.kind === "curve" && plot.layout?.xaxis?.autorange === false);
  const isBusy = isZoomed || !getSelection().isCollapsed || document.activeElement.matches("[type=search]");
  if (isBusy || document.hidden) return;
  const state = {
    inputs: Object.fromEntries(choices.map((each) => [nameOf(each), each.type === "search" ? each.value : each.checked])),
    open: Object.fromEntries(folds.map((fold) => [titleOf(fold), fold.open])),
    scroll: scrollY,
  };
  history.replaceState(state, "");
  location.reload();
}

if (history.state?.inputs) {
  const { inputs, open, scroll } = history.state;
  for (const each of choices) {
    if (nameOf(each) in inputs) each[each.type === "search" ? "value" : "checked"] = inputs[nameOf(each)];
  }
  controls?.elements.filter.dispatchEvent(new Event("input", { bubbles: true }));
  for (const fold of folds) fold.open = open[titleOf(fold)] ?? fold.open;
  scrollTo(0, scroll);
}
if (document.body.dataset.refresh) setInterval(reloadWhenIdle, 1000 * document.body.dataset.refresh);
