// Two panes of sampled groups, which start at the first and the last step. Search and filter apply to both.

const FILTERS = {
  all: () => true,
  signal: (group) => group.members.some((member) => member.advantage),
  flat: (group) => !FILTERS.signal(group),
  cut: (group) => group.members.some((member) => !member.finished),
};
const MOST_MARKS = 50; // in one text

function searched() {
  const words = find("#search").value;
  return words ? new RegExp(words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi") : null;
}

function marked(text, className, pattern) {
  const parts = [];
  let done = 0;
  for (const match of pattern ? text.matchAll(pattern) : []) {
    if (parts.length >= 2 * MOST_MARKS) break;
    parts.push(text.slice(done, match.index), make("mark", "", match[0]));
    done = match.index + match[0].length;
  }
  return make("div", className, ...parts, text.slice(done));
}

function pictures(images) {
  const known = [images].flat().filter((url) => String(url).startsWith("data:image/jpeg;base64,"));
  return known.length ? [make("div", "pictures", ...known.map((src) => Object.assign(make("img"), { src, alt: "An image that the model saw" })))] : [];
}

function groupView(group, names, pattern) {
  const rows = [...group.members]
    .sort((a, b) => b.advantage - a.advantage)
    .map(({ text, scores, reward, advantage, tokens, finished, images }) => [
      make("div", "", marked(text, "text completion", pattern), ...pictures(images)),
      ...names.map((_, at) => figure(short(scores[at]))),
      figure(short(reward)),
      figure((advantage > 0 ? "+" : "") + short(advantage), advantage > 0 ? "up" : advantage < 0 ? "down" : ""),
      figure(count(tokens) + (finished ? "" : ", cut off")),
    ]);
  const titles = ["Completion", ...names, "Total", "Advantage", "Tokens"];
  return make("div", "group", ...pictures(group.images), marked(group.prompt, "text prompt", pattern), table(titles, rows));
}

function matching(run, pattern) {
  const has = (text) => !pattern || text.search(pattern) >= 0;
  const filter = FILTERS[find("#filter").value];
  const wanted = (group) => filter(group) && (has(group.prompt) || group.members.some((member) => has(member.text)));
  return run.samples.map((sample) => ({ ...sample, groups: sample.groups.filter(wanted) })).filter(({ groups }) => groups.length);
}

// Returns the function that searches again.
function addPane(runs, isLate) {
  const choice = make("select", "", ...runs.map((run) => make("option", "", run.name)));
  const slider = Object.assign(make("input"), { type: "range", min: 0, ariaLabel: "Step" });
  const [title, found, list] = [make("strong", "step"), make("span", "muted found"), make("div", "groups")];
  Object.assign(choice, { hidden: runs.length < 2, ariaLabel: "Run" });
  let samples = [];

  function show() {
    const sample = samples[slider.valueAsNumber];
    title.textContent = sample ? `Step ${count(sample.step)}` : "No group matches";
    list.replaceChildren(...(sample?.groups ?? []).map((group) => groupView(group, sample.names, searched())));
    list.scrollTop = 0;
  }

  function search() {
    samples = matching(runs[choice.selectedIndex], searched());
    slider.max = Math.max(0, samples.length - 1);
    slider.value = isLate ? slider.max : 0;
    const groups = samples.reduce((sum, sample) => sum + sample.groups.length, 0);
    found.textContent = `groups: ${count(groups)}, steps: ${count(samples.length)}`;
    show();
  }

  slider.addEventListener("input", show);
  choice.addEventListener("change", search);
  find("#browser .panes").append(make("div", "card pane", make("div", "controls", choice, title, slider, found), list));
  search();
  return search;
}

const sampled = RUNS.filter((run) => run.samples.length);
if (sampled.length) {
  for (const search of [addPane(sampled, false), addPane(sampled, true)]) {
    find("#search").addEventListener("input", search);
    find("#filter").addEventListener("change", search);
  }
} else {
  find("#browser .controls").replaceWith(make("p", "muted", "No groups were recorded."));
}
