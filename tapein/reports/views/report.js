// Draws the figures that the page holds as JSON, and redraws the timeline's single ops as the reader zooms.
"use strict";

const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]] };
const MAX_BARS = 4000;
const DMA = 2;
const TOOLBAR_PX = 20; // above the legend, which it would otherwise cover

const read = (selector) => JSON.parse(document.querySelector(selector).textContent);
const unpack = (text, Type) => new Type(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);

// The last colour is main memory's.
const unitsOf = (view) => [...view.colors.keys()].slice(0, -1);

function draw(element, { data, layout }) {
  const shared = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2430" },
    margin: { l: 60, r: 20, t: 28 + TOOLBAR_PX, b: 42 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  };
  layout.yaxis = { automargin: true, ...layout.yaxis };
  layout.height += TOOLBAR_PX;
  element.style.height = `${layout.height}px`;
  return Plotly.newPlot(element, data, { ...shared, ...layout }, CONFIG);
}

// Rows of units that never worked are left out. `places` gives each other row its position.
function busyRows(view) {
  const UNITS = unitsOf(view).length;
  const busy = unpack(view.busy, Uint8Array);
  const shares = view.rows.map((_, row) => busy.subarray(row * view.bins, (row + 1) * view.bins));
  const worked = (unit) => shares.some((values, row) => row % UNITS === unit && values.some(Boolean));
  const used = unitsOf(view).map(worked);
  const rows = view.rows.map((_, row) => row).filter((row) => used[row % UNITS]);
  return { shares, rows, places: new Map(rows.map((row, place) => [row, place])) };
}

function overviewTraces(view, { shares, rows }) {
  const bins = { x0: view.bin / 2, dx: view.bin };
  const UNITS = unitsOf(view).length;
  const heat = unitsOf(view).map((unit) => ({
    type: "heatmap", ...bins, y0: 0, dy: 1, zmin: 0, zmax: 100, ygap: 1, showscale: false, hoverongaps: false,
    z: rows.map((row) => Array.from(shares[row], (share) => (row % UNITS === unit ? share : null))),
    colorscale: [[0, "#ffffff"], [1, view.colors[unit]]],
    hovertemplate: "%{z}% busy<extra></extra>",
  }));
  const curves = [["matrix units", 0], ["vector units", 1], [`${view.memory} bandwidth`, UNITS]].map(([name, color], index) => ({
    name, ...bins, y: view.means[index], yaxis: "y2", mode: "lines", line: { color: view.colors[color], width: 1.3 },
    visible: view.means[index].some(Boolean),
  }));
  const { start, length, names, places, rows: lanes } = view.launches;
  const strip = {
    type: "bar", orientation: "h", yaxis: "y3", base: start, x: length, y: lanes.map((lane) => -lane), showlegend: false,
    text: names.length <= 300 ? names : undefined, textposition: "inside", insidetextanchor: "middle", textangle: 0,
    hovertext: names.map((name, index) => (places[index] ? `${name}<br>${places[index]}` : name)),
    hoverinfo: "text", marker: { color: names.map((_, index) => (index % 2 ? "#c3cbd5" : "#e1e6ec")) },
  };
  return [...heat, ...curves, strip];
}

// One bar for each op in view, or none while there are too many to tell apart.
function opBars(view, ops, places, from, to) {
  const UNITS = unitsOf(view).length;
  let shown = [];
  for (let i = 0; i < ops.start.length && shown.length <= MAX_BARS; i++) {
    if (ops.start[i] < to && ops.start[i] + ops.length[i] > from && places.has(ops.row[i])) shown.push(i);
  }
  if (shown.length > MAX_BARS) shown = [];
  const lanes = 1 + Math.max(0, ...shown.map((i) => ops.lane[i]));
  const height = (i) => (ops.row[i] % UNITS === DMA ? 0.9 / lanes : 0.9);
  return {
    base: shown.map((i) => ops.start[i]),
    x: shown.map((i) => ops.length[i]),
    y: shown.map((i) => places.get(ops.row[i]) - 0.45 + (ops.lane[i] + 0.5) * height(i)),
    width: shown.map(height),
    hovertext: shown.map((i) => `${view.kinds[ops.kind[i]]}<br>program ${ops.program[i]}, ${+ops.length[i].toPrecision(4)} ${view.unit}`),
    "marker.color": shown.map((i) => view.colors[ops.row[i] % UNITS]),
    "marker.line.width": shown.map((i) => (height(i) > 0.2 && ops.length[i] > (to - from) / 300 ? 0.5 : 0)),
  };
}

async function drawTimeline(element) {
  const view = read("script.overview");
  const types = { start: Float64Array, length: Float32Array, row: Uint8Array, lane: Uint8Array, kind: Uint16Array, program: Uint32Array };
  const ops = Object.fromEntries(Object.entries(read("script.ops")).map(([name, text]) => [name, unpack(text, types[name])]));
  const busy = busyRows(view);
  const strip = 22 + 16 * Math.min(view.launches.rows.reduce((a, b) => Math.max(a, b), 0), 7);
  const height = 108 + strip + 13 * Math.max(busy.rows.length, 6);
  const bars = { type: "bar", orientation: "h", x: [], y: [], hoverinfo: "text", showlegend: false, marker: { line: { color: "#fff" } } };
  const data = [...overviewTraces(view, busy), bars];
  const ticks = { tickvals: busy.rows.map((_, place) => place), ticktext: busy.rows.map((row) => `${view.rows[row]} `), tickfont: { size: 10 } };
  const fixed = { fixedrange: true, zeroline: false };
  await draw(element, {
    data,
    layout: {
      height: height + 70, barmode: "overlay", bargap: 0, showlegend: true,
      xaxis: { title: { text: `time (${view.unit})` }, range: [0, view.bin * view.bins], showgrid: false, zeroline: false },
      yaxis: { ...fixed, ...ticks, showgrid: false, domain: [0, 1 - (108 + strip) / height], range: [busy.rows.length - 0.5, -0.5] },
      yaxis2: { ...fixed, domain: [1 - (98 + strip) / height, 1 - (8 + strip) / height], range: [0, 108], ticksuffix: "% " },
      yaxis3: { ...fixed, showgrid: false, domain: [1 - strip / height, 1], tickvals: [0], ticktext: ["launches "] },
    },
  });
  const showOps = async () => {
    const update = opBars(view, ops, busy.places, ...element.layout.xaxis.range);
    await Plotly.restyle(element, Object.fromEntries(Object.entries(update).map(([key, values]) => [key, [values]])), [data.length - 1]);
    // Where the page holds only some of the ops, the shares stay faintly behind them.
    const faint = element.dataset.complete === "True" ? 0 : 0.25;
    await Plotly.restyle(element, { opacity: update.x.length ? faint : 1, hovertemplate: update.x.length ? "" : "%{z}% busy<extra></extra>", hoverinfo: update.x.length ? "skip" : "z" }, unitsOf(view));
    element.dataset.opsShown = update.x.length;
  };
  element.on("plotly_relayout", showOps);
  await showOps();
}

const drawings = [...document.querySelectorAll("script.figure")].map((script) => draw(script.parentElement, JSON.parse(script.textContent)));
const timeline = document.querySelector(".timeline");
if (timeline) drawings.push(drawTimeline(timeline));
const drawn = Promise.all(drawings).then(() => (document.body.dataset.drawn = drawings.length));
