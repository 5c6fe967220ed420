// One chart for each metric, with a line for each run. A chart is drawn when it scrolls into view.

const CURVES = [
  [/^reward$/, "Total reward"],
  [/^rewards\/.*\/mean$/, "Reward"],
  [/^eval_(.*_)?reward$/, "Evaluation"],
  [/^eval_.*pass@\d+$/, "Evaluation"],
  [/^entropy$/, "Entropy"],
  [/^kl$/, "KL"],
  [/^completions\/mean_length$/, "Length"],
  [/^completions\/clipped_ratio$/, "Truncated"],
  [/^frac_reward_zero_std$/, "Without signal"],
  [/^sampling\/(kept|discarded)_groups$/, "Dynamic sampling"],
  [/^grad_norm$/, "Gradient"],
];
const COSTS = [
  [/^step_time$/, "Seconds a step"],
  [/^tokens_per_second$/, "Speed"],
  [/^memory\/(process|gpu_allocated|gpu_reserved)$/, "GiB"],
];
const LAST_STEP = Math.max(1, ...RUNS.map((run) => run.steps));

function traces(run, curve) {
  // Plotly reads tags and entities in a name.
  const name = visible(run.name).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const edge = { x: curve.steps, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const band = [{ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${run.colour}26` }];
  const line = {
    x: curve.steps,
    y: curve.values,
    name,
    mode: curve.steps.length <= 30 ? "lines+markers" : "lines",
    line: { color: run.colour, width: 1.5 },
    marker: { size: 4 },
    hovertemplate: "%{y:.4~g}",
  };
  return curve.low ? [...band, line] : [line];
}

function draw(chart) {
  const name = chart.dataset.metric;
  const axis = { gridcolor: "#eceff3", zeroline: false };
  const layout = {
    margin: { l: 44, r: 8, t: 4, b: 22 },
    font: { size: 11, color: "#5a6573" },
    showlegend: false,
    hovermode: "x unified",
    xaxis: { ...axis, range: [-0.02 * LAST_STEP, 1.02 * LAST_STEP], hoverformat: ",d" },
    yaxis: { ...axis, exponentformat: "e", automargin: true },
  };
  const data = RUNS.flatMap((run) => (Object.hasOwn(run.curves, name) ? traces(run, run.curves[name]) : []));
  Plotly.newPlot(chart, data, layout, { displayModeBar: false, responsive: true });
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    draw(target);
  }
});

const unplaced = new Set(RUNS.flatMap((run) => Object.keys(run.curves)).sort(new Intl.Collator("en", { numeric: true }).compare));

function place(selector, kinds) {
  for (const [pattern, title] of kinds) {
    for (const name of [...unplaced].filter((name) => pattern.test(name))) {
      unplaced.delete(name);
      const chart = make("div", "chart");
      chart.dataset.metric = name;
      find(selector).append(make("div", "card", make("h3", "", title, " ", make("span", "muted", name)), chart));
      watcher.observe(chart);
    }
  }
}

place("#curves .charts", CURVES);
place("#costs .charts", COSTS);
place("#others .charts", [[/^/, ""]]);
if (!find("#curves .chart")) find("#curves").append(make("p", "muted", "No step has been logged."));
if (RUNS.some((run) => Object.values(run.curves).some((curve) => curve.low))) {
  find("#curves h2").after(make("p", "muted", "A line is the mean over a stretch of steps, and its band is their range."));
}
