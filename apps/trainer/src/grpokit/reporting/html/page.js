"use strict";
// The summary, warnings, costs and settings. All that a run supplies enters the page as text nodes, never as markup.

const RUNS = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555"];
RUNS.forEach((run, at) => (run.colour = COLOURS[at % COLOURS.length]));
// The parts of a step that do not overlap. Every other span lies inside one of them.
const STAGES = ["rollout", "scoring", "old_logprobs", "reference_logprobs", "entropy_quantile", "forward", "backward", "reduce", "optimizer"];
// Controls, and marks that reorder text.
const ACTIVE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;

const find = (selector) => document.querySelector(selector);
const visible = (text) => text.replace(ACTIVE, (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`);
const count = (value) => value.toLocaleString("en");
const short = (value) => (typeof value === "number" ? String(Number(value.toPrecision(3))) : "–");

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return element;
}

const cell = (content) => (content instanceof HTMLTableCellElement ? content : make("td", "", content));
const figure = (text, className = "") => make("td", `number ${className}`, text);

function table(titles, rows) {
  const head = titles.map((title, at) => make("th", rows[0]?.[at]?.classList?.contains("number") ? "number" : "", title));
  return make("table", "", make("tr", "", ...head), ...rows.map((row) => make("tr", "", ...row.map(cell))));
}

function label(run) {
  const swatch = make("span", "swatch");
  swatch.style.background = run.colour;
  return make("span", "", swatch, run.name);
}

function bar(share, run) {
  const element = make("div", "bar");
  Object.assign(element.style, { width: `${Math.min(100, 100 * share)}%`, background: run.colour });
  return element;
}

// The means of a curve's first and last tenth.
function change(curve) {
  if (!curve) return "–";
  const size = Math.ceil(curve.values.length / 10);
  const mean = (values) => short(values.reduce((sum, value) => sum + value) / size);
  return `${mean(curve.values.slice(0, size))} → ${mean(curve.values.slice(-size))}`;
}

function showOverview() {
  const rows = RUNS.map((run) => [
    label(run),
    run.model || "–",
    run.status,
    figure(count(run.steps) + (run.max_steps ? ` of ${count(run.max_steps)}` : "")),
    figure(change(run.curves.reward)),
  ]);
  const titles = ["Run", "Model", "Status", "Steps", "Reward, first and last tenth"];
  find("#overview").append(make("div", "card", table(titles, rows)));
  document.title = `${RUNS.map((run) => run.name).join(", ")} – grpokit report`;
}

function showWarnings() {
  const items = RUNS.flatMap((run) =>
    run.warnings.map(({ step, text }) => {
      const when = step === null ? "" : step ? `Step ${count(step)}: ` : "At the start: ";
      return make("li", "", ...(RUNS.length > 1 ? [label(run), " "] : []), make("span", "muted", when), text);
    }),
  );
  find("#warnings").append(items.length ? make("ul", "", ...items) : make("p", "muted", "None recorded."));
}

function timeCard(run) {
  const spans = Object.entries(run.seconds).map(([name, seconds]) => [name.slice(name.indexOf(".") + 1), seconds]);
  const stages = spans.filter(([name]) => STAGES.includes(name));
  const inner = spans.filter(([name]) => !STAGES.includes(name));
  const total = stages.reduce((sum, [, seconds]) => sum + seconds, 0);
  const longest = Math.max(...spans.map(([, seconds]) => seconds));
  const rows = (part) =>
    part
      .sort((a, b) => b[1] - a[1])
      .map(([name, seconds]) => [name, figure(short(seconds)), figure(share(seconds)), bar(seconds / longest, run)]);
  // Another trainer's spans nest in ways that are not known here, so they have no sum.
  const isOurs = stages.some(([name]) => name === "rollout");
  const share = (seconds) => (isOurs && total ? `${((100 * seconds) / total).toFixed(1)}%` : "");
  const card = make("div", "card time", make("h3", "", label(run), make("span", "muted", " · time")));
  if (stages.length) card.append(table(["Stage", "Seconds a step", "Share", ""], rows(stages)));
  if (inner.length) card.append(table([isOurs ? "Other spans, which may overlap" : "Span", "Seconds a step", "", ""], rows(inner)));
  if (!spans.length) card.append(make("p", "muted", "No timings were logged."));
  if (run.spans) card.append(make("details", "", make("summary", "muted", "Every span, nested"), make("pre", "", run.spans)));
  return card;
}

function memoryCard(run) {
  const highest = (name) => run.curves[name] && Math.max(...(run.curves[name].high ?? run.curves[name].values));
  const onGpu = "memory/gpu_peak" in run.curves;
  const peak = highest("memory/gpu_peak") ?? highest("memory/process_peak") ?? highest("memory/process");
  const card = make("div", "card memory", make("h3", "", label(run), make("span", "muted", " · memory")));
  if (!peak) {
    card.append(make("p", "muted", "No memory figures were logged."));
    return card;
  }
  const { weights = 0, gradients = 0, optimizer = 0, ...spans } = run.memory;
  const rest = onGpu ? "the rest: activations, caches, copies of weights" : "the rest: activations, caches, Python itself";
  const parts = [
    ["weights", weights],
    ["gradients", gradients],
    ["optimizer state", optimizer],
    [rest, Math.max(0, peak - weights - gradients - optimizer)],
    [onGpu ? "peak on the GPU" : "peak of the process", peak],
    ...Object.entries(spans),
  ];
  card.append(table(["Part", "GiB", ""], parts.map(([name, size]) => [name, figure(short(size)), bar(size / peak, run)])));
  return card;
}

function showSettings() {
  const names = [...new Set(RUNS.flatMap((run) => Object.keys(run.settings)))].sort();
  const value = (run, name) => (Object.hasOwn(run.settings, name) ? run.settings[name] : run.model ? "default" : "–");
  const rows = names.map((name) => {
    const values = RUNS.map((run) => value(run, name));
    return [new Set(values).size > 1 ? make("strong", "", name) : name, ...values];
  });
  find("#settings").append(make("div", "card", table(["Setting", ...RUNS.map(label)], rows)));
}

showOverview();
showWarnings();
find("#costs .panes").append(...RUNS.flatMap((run) => [timeCard(run), memoryCard(run)]));
showSettings();
