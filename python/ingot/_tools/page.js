"use strict";
// Names may hold anything, so they reach the document only as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const launches = data.launches;
const COLOURED = ["matmul", "convolution", "attention", "normalize", "group"];
const longest = launches.reduce((most, launch) => Math.max(most, launch.microseconds || 0), 0) || 1;
const rounds = new Map(); // the round that each repeat shows
let chosen = 0;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const replace = (node, children) => {
  node.replaceChildren();
  filled(node, {}, children);
};

// Control characters are invisible, and some would reorder the text around them.
const shown = (name) => name.replace(/[\p{Cc}\p{Cf}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
const colour = (kind) => `--colour: var(--${COLOURED.includes(kind) ? kind : "other"})`;
const titleOf = (launch) => shown(launch.layers[0] ?? launch.name);
const timeOf = (positions) => positions.reduce((sum, i) => sum + launches[i].microseconds, 0);
const timeText = (us) => (us >= 1000 ? `${(us / 1000).toFixed(2)} ms` : `${us.toFixed(1)} µs`);
const percent = (share) => `${(100 * share).toFixed(0)}%`;
const terms = (pairs) =>
  pairs.filter(([, value]) => value).flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);

function scaled(count, base, units) {
  const power = Math.min(Math.floor(Math.log(Math.max(count, 1)) / Math.log(base) + 1e-9), units.length - 1);
  return `${+(count / base ** power).toFixed(1)} ${units[power]}`;
}
const bytesText = (count) => scaled(count, 1024, ["bytes", "KiB", "MiB", "GiB"]);

function showFacts() {
  document.title = byId("title").textContent = shown(data.title);
  const { memory, options } = data;
  const port = (each) => shown(`${each.name}: ${each.dtype} [${each.shape.join(", ")}]`);
  const lines = (texts) => texts.length && texts.map((text) => html("div", {}, text));
  const kernels = Object.keys(data.sources).length;
  replace(byId("facts"), terms([
    ["target", [data.target, options.precision].filter(Boolean).join(", ")],
    ["entry", data.entries.length > 1 && shown(data.entry)],
    ["kept in fp32", lines(options.keep_fp32.map(shown))],
    ["dimensions", Object.entries(data.dims).map(([name, [low, high]]) => `${name}: ${low} to ${high}`).join(", ")],
    ["guards", lines(data.guards)],
    ["inputs", lines(data.inputs.map(port))],
    ["outputs", lines(data.outputs.map(port))],
    ["state", data.state.length && `${data.state.length} tensors`],
    ["weights", `${data.weights} tensors, ${data.weight_elements.toLocaleString("en")} elements`],
    ["memory", launches.length && `${bytesText(memory.weights)} of weights; ${bytesText(memory.arena)} of arena, ` +
      `for a peak of ${bytesText(memory.peak_live)} live`],
    ["launches", launches.length && `${launches.length}, of ${kernels} distinct kernels`],
  ]));
  byId("graph-text").textContent = data.graph;
}

function showProfile() {
  const total = timeOf([...launches.keys()]);
  const kinds = new Map();
  for (const { kind, microseconds } of launches) kinds.set(kind, (kinds.get(kind) ?? 0) + microseconds);
  const sizes = Object.entries(data.profile.sizes).map(([name, size]) => `, ${name} = ${size}`);
  byId("profile-note").textContent = `${timeText(total)} on ${data.profile.gpu}${sizes.join("")}`;
  replace(byId("kinds"), [...kinds].sort((a, b) => b[1] - a[1]).map(([kind, time]) => [
    html("span", {}, shown(kind)),
    html("div", { class: "bar", style: `${colour(kind)}; width: ${(100 * time) / total}%` }),
    html("span", { class: "figure" }, timeText(time)),
    html("span", { class: "figure faint" }, percent(time / total)),
  ]));
  for (const id of ["profile", "by-time", "heading"]) byId(id).hidden = false;
}

const PLOT = { left: 64, right: 8, top: 8, bottom: 22, height: 240 };
const plotWidth = () => byId("arena").clientWidth;
const arenaX = (time) => PLOT.left + (time / (launches.length + 2)) * (plotWidth() - PLOT.left - PLOT.right);

function showArena() {
  const width = plotWidth(), floor = PLOT.height - PLOT.bottom, size = Math.max(data.memory.arena, 1);
  const xs = Array.from({ length: launches.length + 3 }, (_, time) => arenaX(time));
  const y = (bytes) => floor - (bytes / size) * (floor - PLOT.top);
  const parts = [];
  for (let bytes = 0; bytes <= size; bytes += 2 ** Math.max(Math.ceil(Math.log2(size / 6)), 0)) {
    parts.push(svg("line", { x1: PLOT.left, x2: width - PLOT.right, y1: y(bytes), y2: y(bytes) }));
    parts.push(svg("text", { x: PLOT.left - 6, y: y(bytes) + 4, "text-anchor": "end" }, bytesText(bytes)));
  }
  const step = [1, 2, 5, 10, 20, 50, 100, 200, 500].find((n) => launches.length / n <= 16) ?? 1000;
  for (let number = step; number <= launches.length; number += step) {
    const x = (xs[number] + xs[number + 1]) / 2;
    parts.push(svg("text", { x, y: PLOT.height - 6, "text-anchor": "middle" }, `${number}`));
  }
  parts.push(svg("text", { x: PLOT.left - 6, y: PLOT.height - 6, "text-anchor": "end" }, "launch"));
  const live = new Array(launches.length + 2).fill(0);
  for (const { offset, bytes, first, last, port } of data.arena) {
    for (let time = first; time <= last; ++time) live[time] += bytes;
    const position = Math.min(Math.max(first, 1), launches.length) - 1, writer = launches[position];
    const box = { x: xs[first], y: y(offset + bytes), width: xs[last + 1] - xs[first] };
    box.height = Math.max(y(offset) - box.y, 1.5);
    box.style = port ? "--colour: var(--port)" : colour(writer.kind);
    const tip = `${port ? shown(port) : titleOf(writer)}\n${bytesText(bytes)}, launches ${first} to ${last}`;
    parts.push(svg("rect", { ...box, click: () => choose(position, true) }, svg("title", {}, tip)));
  }
  const points = live.map((bytes, time) => `${xs[time]},${y(bytes)} ${xs[time + 1]},${y(bytes)}`).join(" ");
  parts.push(svg("polyline", { points }), svg("line", { id: "cursor", y1: 0, y2: floor }));
  replace(byId("arena"), [svg("svg", { height: PLOT.height, role: "img", "aria-label": "The arena" }, parts)]);
  const kinds = COLOURED.filter((kind) => launches.some((launch) => launch.kind === kind));
  replace(byId("legend"), [
    [...kinds, "other"].map((kind) => html("span", { style: colour(kind) }, kind)),
    html("span", { style: "--colour: var(--port)" }, "input or output"),
  ]);
}

function launchRow(i) {
  const launch = launches[i];
  const more = launch.layers.length > 1 ? html("span", { class: "faint" }, ` +${launch.layers.length - 1}`) : [];
  const time = !data.profile ? [] : [
    html("span", { class: "figure faint", title: "Share of the roofline" }, launch.roofline ? percent(launch.roofline) : ""),
    html("span", { class: "figure" }, timeText(launch.microseconds)),
    html("div", { class: "track" }, html("div", { class: "bar", style: `width: ${(100 * launch.microseconds) / longest}%` })),
  ];
  return html("div", {
    class: i === chosen ? "launch chosen" : "launch", style: colour(launch.kind), "data-position": i, tabindex: 0,
    click: () => choose(i), keydown: (event) => event.key === "Enter" && choose(i),
  },
  html("span", { class: "figure number faint" }, `${launch.number}`),
  html("div", { class: "names" }, html("div", {}, titleOf(launch), more), html("div", { class: "faint" }, shown(launch.summary))),
  time);
}

// A run that does what an earlier one does. It is closed until it has a round to show.
function echoView(item) {
  const all = item.flat(Infinity), earlier = data.echoes[all[0]], isOpen = rounds.has(item);
  const toggle = () => {
    if (!rounds.delete(item)) rounds.set(item, 0);
    showGraph();
  };
  const time = data.profile ? `, ${timeText(timeOf(all))}` : "";
  const span = `launches ${all[0] + 1} to ${all.at(-1) + 1}, like ${earlier + 1} to ${earlier + all.length}${time}`;
  return html("div", { class: "repeat" },
    html("header", isOpen ? {} : { "data-position": all[0], "data-count": all.length },
      html("div", { class: "names" }, html("div", {}, `${titleOf(launches[all[0]])} …`), html("div", { class: "faint" }, span)),
      html("button", { click: toggle }, isOpen ? "Fold" : "Unfold")),
    isOpen ? item[0].map(itemView) : []);
}

function itemView(item) {
  if (!Array.isArray(item)) return launchRow(item);
  if (item.length === 1) return echoView(item);
  const round = rounds.get(item) ?? 0, all = item.flat(Infinity);
  const turn = (by, sign, label) => html("button", { "aria-label": label, click: () => {
    rounds.set(item, (round + by + item.length) % item.length);
    showGraph();
  } }, sign);
  const span = `launches ${all[0] + 1} to ${all.at(-1) + 1}${data.profile ? `, ${timeText(timeOf(all))} in all` : ""}`;
  return html("div", { class: "repeat" },
    html("header", {}, html("strong", {}, `× ${item.length}`), html("span", { class: "faint" }, span),
      turn(-1, "‹", "Previous round"), `${round + 1} of ${item.length}`, turn(1, "›", "Next round")),
    item[round].map(itemView));
}

// An edge from a round that is not shown comes from the same step of the round that is.
function drawEdges(graph) {
  const top = graph.getBoundingClientRect().top, x = 72;
  const heights = new Map([...graph.querySelectorAll("[data-position]")].flatMap((row) => {
    const box = row.getBoundingClientRect(), { position, count = 1 } = row.dataset;
    return Array.from({ length: +count }, (_, i) => [+position + i, box.top - top + box.height / 2]);
  }));
  const standIn = (items, i) => {
    const repeat = items.find((item) => Array.isArray(item) && item.flat(Infinity).includes(i));
    if (!repeat) return i;
    const all = repeat.flat(Infinity), round = repeat[rounds.get(repeat) ?? 0];
    return standIn(round, round.flat(Infinity)[(i - all[0]) % (all.length / repeat.length)]);
  };
  const parts = [], drawn = new Set();
  for (const [i, to] of heights) {
    for (const source of launches[i].sources) {
      const from = heights.get(heights.has(source) ? source : standIn(data.folded, source));
      const isChosen = i === chosen || source === chosen;
      if (from === undefined || from === to || (drawn.has(`${from} ${to}`) && !isChosen)) continue;
      drawn.add(`${from} ${to}`);
      const bend = x - Math.min(90, 3.2 * Math.sqrt(Math.max(Math.abs(to - from) - 45, 0)));
      parts.push(svg("path", {
        d: `M${x} ${from} C${bend} ${from} ${bend} ${to} ${x} ${to}`, "stroke-dasharray": from > to ? "3 3" : "none",
        class: isChosen ? "chosen" : Math.abs(to - from) > 500 ? "far" : "",
      }));
    }
  }
  for (const { dataset } of graph.querySelectorAll("[data-position]")) {
    const i = +dataset.position;
    parts.push(svg("circle", { cx: x, cy: heights.get(i), r: 5, style: colour(dataset.count ? "" : launches[i].kind) }));
  }
  graph.append(svg("svg", { width: 84, height: 1 }, parts));
}

function showGraph() {
  const graph = byId("graph"), query = byId("filter").value.toLowerCase(), slowest = byId("slowest").checked;
  const matches = (i) => [...launches[i].layers, launches[i].summary].some((text) => text.toLowerCase().includes(query));
  const items = query || slowest || byId("unfold").checked ? [...launches.keys()].filter(matches) : data.folded;
  if (slowest) items.sort((a, b) => launches[b].microseconds - launches[a].microseconds);
  replace(graph, items.length ? items.map(itemView) : [html("p", { class: "note" }, "No launch matches.")]);
  if (!query && !slowest) drawEdges(graph);
}

function showDetails() {
  const launch = launches[chosen];
  const links = (positions) =>
    positions.length && positions.map((i) => html("button", { title: titleOf(launches[i]), click: () => choose(i, true) }, `${i + 1}`));
  const rates = [launch.tflops && `${launch.tflops.toFixed(1)} TFLOP/s`, launch.gbps && `${launch.gbps.toFixed(0)} GB/s`];
  replace(byId("details"), [
    html("h2", {}, `Launch ${launch.number}`),
    html("dl", {}, terms([
      ["layers", launch.layers.length && launch.layers.map((layer) => html("div", {}, shown(layer)))],
      ["work", shown(launch.summary)],
      ["kernel", launch.name],
      ["grid", `${launch.grid.join(" × ")} blocks of ${launch.threads} threads, ${bytesText(launch.shared_bytes)} shared`],
      ["operations", launch.operations && scaled(launch.operations, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"])],
      ["traffic", launch.bytes && `at least ${bytesText(launch.bytes)}`],
      ["time", data.profile && [timeText(launch.microseconds), ...rates].filter(Boolean).join(", ")],
      ["roofline", launch.roofline && `${percent(launch.roofline)}, bound by ${launch.bound}`],
      ["reads from", links(launch.sources)],
      ["read by", links([...launches.keys()].filter((i) => launches[i].sources.includes(chosen)))],
    ])),
    html("pre", {}, data.sources[launch.kernel]),
  ]);
  for (const end of ["x1", "x2"]) byId("cursor").setAttribute(end, arenaX(launch.number + 0.5));
}

function turnTo(items, i) {
  for (const repeat of items.filter(Array.isArray)) {
    const round = repeat.findIndex((each) => each.flat(Infinity).includes(i));
    if (round < 0) continue;
    rounds.set(repeat, round);
    turnTo(repeat[round], i);
  }
}

function choose(i, scrolls = false) {
  chosen = i;
  turnTo(data.folded, i);
  showGraph();
  showDetails();
  document.querySelector(".launch.chosen")?.focus({ preventScroll: !scrolls });
}

function showKernels() {
  showArena();
  showGraph();
  showDetails();
}

showFacts();
if (data.profile) showProfile();
if (launches.length) {
  showKernels();
  for (const id of ["filter", "unfold", "slowest"]) byId(id).addEventListener("input", showGraph);
  addEventListener("resize", showKernels);
} else {
  byId("kernels").hidden = true;
  byId("text").open = true;
}
