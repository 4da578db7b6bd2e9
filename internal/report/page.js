"use strict";

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const rootStyle = getComputedStyle(document.documentElement);
const colour = name => rootStyle.getPropertyValue("--" + name);

const GUTTER = 170, AXIS = 20, MEMORY_HEIGHT = 150, NARROWEST = 1000;
const ROLES = ["parameters", "gradients", "optimizer", "activations", "buffers"];
const STACK = [0, 2, 1, 4, 3]; // what varies most goes on top
const FONT = "11px " + getComputedStyle(document.body).fontFamily;

for (const label of data.labels) label.rgb = colour(label.Phase).match(/\w\w/g).map(hex => parseInt(hex, 16));
for (const [index, rank] of data.ranks.entries()) {
  rank.open = index === 0 || data.ranks.length <= 4;
  for (const stream of rank.streams) {
    let end = 0;
    stream.spans = chunks(stream.spans, 5).map(([gap, length, share, label, launches]) => {
      const start = end + gap;
      end = start + length;
      return {start, end, share, launches, label: data.labels[label]};
    });
  }
  rank.memory = chunks(rank.memory, 1 + ROLES.length).map(([start, ...kib]) => ({start, bytes: kib.map(k => k * 1024)}));
  rank.memory.forEach((level, i) => level.end = rank.memory[i + 1]?.start ?? data.nanos);
  byId("rank").add(new Option(rank.name, index, false, rank.arena > data.ranks[byId("rank").value || 0].arena));
}

const view = {from: 0, to: Math.max(data.nanos, 1)};
let rows = [];

function chunks(list, size) {
  return Array.from({length: list.length / size}, (_, i) => list.slice(i * size, (i + 1) * size));
}

function inUnits(value, base, names, digits = 3) {
  let unit = 0;
  for (; unit < names.length - 1 && value >= base; unit++) value /= base;
  return +value.toPrecision(Math.min(digits, 12)) + " " + names[unit];
}
const time = (nanos, digits) => inUnits(nanos, 1000, ["ns", "µs", "ms", "s"], digits);
const size = bytes => inUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

const plotWidth = () => Math.max(byId("timeline").clientWidth - GUTTER, 1);
const nanosAt = x => view.from + (x - GUTTER) / plotWidth() * (view.to - view.from);

// firstAfter finds the first of some ordered spans that ends after a moment.
function firstAfter(spans, nanos) {
  let low = 0, high = spans.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (spans[middle].end > nanos) high = middle; else low = middle + 1;
  }
  return low;
}

// eachInView gives visit the spans in view, with their left and right edges.
function eachInView(spans, visit) {
  const width = plotWidth(), x = nanos => GUTTER + width * Math.min(Math.max((nanos - view.from) / (view.to - view.from), 0), 1);
  for (let i = firstAfter(spans, view.from); i < spans.length && spans[i].start < view.to; i++) {
    visit(spans[i], x(spans[i].start), x(spans[i].end));
  }
}

function blank(canvas, height) {
  canvas.style.height = height + "px";
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = FONT;
  pen.textBaseline = "middle";
  return pen;
}

function write(pen, text, x, y, room, ink) {
  while (text.length > 1 && pen.measureText(text).width > room) text = text.slice(0, -2) + "…";
  pen.fillStyle = ink;
  pen.fillText(text, x, y);
}

function drawAxis(pen, height) {
  const span = view.to - view.from, rough = span * 120 / plotWidth(), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(k => k * power >= rough);
  const digits = Math.ceil(Math.log10(view.to / step)) + 2;
  for (let tick = Math.ceil(view.from / step); tick * step < view.to; tick++) {
    const x = Math.round(GUTTER + (tick * step - view.from) / span * plotWidth());
    pen.fillStyle = colour("line");
    pen.fillRect(x, 2, 1, height);
    write(pen, tick ? time(tick * step, digits) : "0", x + 4, 8, 110, colour("faint"));
  }
}

function drawTimeline() {
  const tall = data.ranks.length > 4 ? 15 : 18;
  let top = AXIS;
  rows = data.ranks.flatMap(rank => {
    const streams = rank.open ? rank.streams : rank.streams.slice(0, 1);
    const own = streams.map((stream, i) => ({rank, stream, first: i === 0, top: top + i * (tall + 2), height: tall}));
    top += streams.length * (tall + 2) + (rank.open ? 5 : 0);
    return own;
  });
  const pen = blank(byId("timeline"), top);
  drawAxis(pen, top);
  for (const {rank, stream, first, top, height} of rows) {
    const name = first ? (rank.open ? "▾ " : "▸ ") + rank.name : stream.name, indent = first ? 0 : 14;
    write(pen, name, indent, top + height / 2, GUTTER - 8 - indent, colour(first ? "ink" : "faint"));
    pen.fillStyle = colour("lane");
    pen.fillRect(GUTTER, top, plotWidth(), height);
    drawStream(pen, stream, top, height);
  }
}

// drawStream gives each pixel the height of its busy share, and the blend of the colours of what runs in it.
function drawStream(pen, stream, top, height) {
  const columns = Array.from({length: GUTTER + plotWidth() + 1}, () => ({busy: 0, rgb: [0, 0, 0]})), wide = [];
  eachInView(stream.spans, (span, left, right) => {
    if (right - left > 12) wide.push([span, left, right]);
    for (let x = Math.floor(left); x < right; x++) {
      const busy = (Math.min(right, x + 1) - Math.max(left, x)) * span.share;
      columns[x].busy += busy;
      span.label.rgb.forEach((channel, i) => columns[x].rgb[i] += busy * channel);
    }
  });
  columns.forEach(({busy, rgb}, x) => {
    if (!busy) return;
    const filled = Math.max(height * Math.min(busy, 1), 1.5);
    pen.fillStyle = `rgb(${rgb.map(channel => Math.round(channel / busy))})`;
    pen.fillRect(x, top + height - filled, 1, filled);
  });
  for (const [span, left, right] of wide) {
    pen.clearRect(Math.floor(right), top, 1, height);
    if (right - left > 44 && span.share > 0.8) write(pen, span.label.Name, left + 4, top + height / 2, right - left - 8, colour("paper"));
  }
}

function drawMemory() {
  const rank = data.ranks[byId("rank").value], pen = blank(byId("memory"), MEMORY_HEIGHT);
  const scale = (MEMORY_HEIGHT - AXIS) / rank.arena, inks = ROLES.map(colour);
  drawAxis(pen, MEMORY_HEIGHT);
  eachInView(rank.memory, (level, left, right) => {
    let below = 0;
    for (const role of STACK) {
      const bottom = Math.round(below * scale), top = Math.round((below += level.bytes[role]) * scale);
      pen.fillStyle = inks[role];
      pen.fillRect(Math.round(left), MEMORY_HEIGHT - top, Math.round(right) - Math.round(left), top - bottom);
    }
  });
  pen.fillStyle = colour("faint");
  pen.fillRect(GUTTER, AXIS, plotWidth(), 1);
  write(pen, "allocated: " + size(rank.arena), 0, AXIS, GUTTER - 8, colour("ink"));
  STACK.forEach((role, i) => {
    const y = MEMORY_HEIGHT - 10 - 17 * i;
    pen.fillStyle = inks[role];
    pen.fillRect(0, y - 5, 9, 9);
    write(pen, ROLES[role], 14, y, GUTTER - 22, colour("faint"));
  });
}

function draw() {
  byId("range").textContent = time(view.to - view.from) + " in view";
  drawTimeline();
  drawMemory();
}

function show(from, span) {
  span = Math.min(Math.max(span, NARROWEST), Math.max(data.nanos, 1));
  view.from = Math.max(Math.min(from, data.nanos - span), 0);
  view.to = view.from + span;
  draw();
}

function zoom(factor, about = (view.from + view.to) / 2) {
  const span = Math.max((view.to - view.from) / factor, NARROWEST);
  show(about - (about - view.from) * span / (view.to - view.from), span);
}

const rowAt = y => rows.find(row => y >= row.top && y < row.top + row.height + 2);

function spanAt(spans, x) {
  const span = spans[firstAfter(spans, nanosAt(x - 1))];
  return x >= GUTTER && span?.start <= nanosAt(x + 1) ? span : undefined;
}

function describeLaunch({offsetX, offsetY}) {
  const row = rowAt(offsetY), span = row && spanAt(row.stream.spans, offsetX);
  if (!span) return [];
  const {Name, Phase, Shapes, Source} = span.label;
  const detail = Shapes ? Phase : `${span.launches.toLocaleString("en")} merged, busy ${Math.round(100 * span.share)}% of the time`;
  return [`${Name}: ${time(span.end - span.start)} on ${row.stream.name}`, detail, Shapes, Source];
}

function describeLevel({offsetX}) {
  const level = spanAt(data.ranks[byId("rank").value].memory, offsetX);
  return level ? [size(level.bytes.reduce((a, b) => a + b)) + " in use", ...ROLES.map((role, i) => `${role}: ${size(level.bytes[i])}`)] : [];
}

function tell(event, lines) {
  const tip = byId("tip");
  tip.textContent = lines.filter(Boolean).join("\n");
  tip.hidden = lines.length === 0;
  tip.style.left = Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20), 0) + "px";
  tip.style.top = Math.min(event.clientY + 16, innerHeight - tip.offsetHeight) + "px";
}

for (const [canvas, describe] of [[byId("timeline"), describeLaunch], [byId("memory"), describeLevel]]) {
  let held; // the moment under the pointer when the drag began
  canvas.onpointerdown = event => {
    held = nanosAt(event.offsetX);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointerup = canvas.onpointercancel = () => held = undefined;
  canvas.onpointerleave = event => tell(event, []);
  canvas.onpointermove = event => {
    if (held !== undefined) show(view.from + held - nanosAt(event.offsetX), view.to - view.from);
    tell(event, held === undefined ? describe(event) : []);
  };
  canvas.ondblclick = event => event.offsetX >= GUTTER && zoom(4, nanosAt(event.offsetX));
  canvas.addEventListener("wheel", event => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(-Math.max(Math.min(event.deltaY, 50), -50) / 100), nanosAt(Math.max(event.offsetX, GUTTER)));
  }, {passive: false});
}
byId("timeline").onclick = event => {
  const row = event.offsetX < GUTTER && rowAt(event.offsetY);
  if (!row) return;
  row.rank.open = !row.rank.open;
  draw();
};
byId("zoom-in").onclick = () => zoom(2);
byId("zoom-out").onclick = () => zoom(0.5);
byId("reset").onclick = () => show(0, data.nanos);
byId("rank").onchange = drawMemory;
addEventListener("resize", draw);
draw();
