"""The report in headless Chromium. Without Chromium these fail."""

import json

import pytest
from transformers import TrainerState

from benchmarks.report import ALL_DRAWN, REWARDS, chromium, group_of, record
from grpokit import GRPOConfig
from grpokit.records import StepReport
from grpokit.reporting.html import page
from grpokit.reporting.runlog import RunLog
from grpokit_profiling import Profiler

pytestmark = pytest.mark.slow

MARKUP = "</script><!--<script>window.ran=1</script><img src=x onerror='window.ran=1'><a href='x'>$data &amp;</a>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens runs with no network. The page may ask for no other file and log no error."""
    faults, file = [], tmp_path / "report.html"

    def show(*runs):
        page.write(runs, file)
        window = context.new_page()
        window.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))
        window.on("console", lambda message: message.type == "error" and faults.append(message.text))
        window.on("pageerror", lambda error: faults.append(error))
        window.goto(file.as_uri())
        window.wait_for_function(f"() => {ALL_DRAWN}")
        return window

    with browser.new_context(viewport={"width": 1440, "height": 1000}, offline=True) as context:
        yield show
    assert faults == []


def write_run(folder, rollouts, names=REWARDS, warnings=()):
    runlog, state = RunLog(GRPOConfig(str(folder)), names, Profiler(), warnings), TrainerState()
    with runlog.recording():
        runlog.on_train_begin(None, state, None)
        for state.global_step, groups in enumerate(rollouts):
            metrics = {"reward": state.global_step / 2, f"rewards/{names[0]}/mean": 1, "sampling/kept_groups": 2}
            runlog.add_step(StepReport(0.0, groups, {}), state, metrics)
        seconds = {"rollout": 3.0, "scoring": 1.0, names[0]: 0.5}
        timings = {f"profiling/Time taken: GRPOTrainer.{name}": value for name, value in seconds.items()}
        state.log_history.append({"step": len(rollouts), "eval_pass@2": 0.5, **timings})
        runlog.on_log(None, state, None)
    return folder


def lines(window, metric):
    return window.locator(f"[data-metric='{metric}']").evaluate("chart => chart.data.map(line => [line.name, line.y])")


def test_runs_overlay(show, tmp_path):
    (tmp_path / "trl").mkdir()
    history = [{"step": 1, "reward": 0.25, "kl": float("nan")}, {"step": 2, "reward": 0.75, "kl": 0.1}]
    (tmp_path / "trl/trainer_state.json").write_text(json.dumps({"log_history": history}))
    window = show(write_run(tmp_path / "ours", [()] * 3, warnings=["Packing is off."]), tmp_path / "trl")

    assert lines(window, "reward") == [["ours", [0, 0.5, 1]], ["trl", [0.25, 0.75]]]
    assert lines(window, "kl") == [["trl", [0.1]]]
    assert window.locator("#curves [data-metric='eval_pass@2'] .point").count() == 1
    assert window.locator("#curves [data-metric='sampling/kept_groups'] .point").count() == 3
    assert window.inner_text("#warnings li") == "ours At the start: Packing is off."
    assert window.locator(".time tr", has_text="rollout").inner_text().split() == ["rollout", "3", "75.0%"]
    assert "peak of the process" in window.locator(".memory").first.inner_text()


def test_groups_can_be_searched_with_early_beside_late(show, tmp_path):
    flat = group_of("Hard?", ["no.", "no."], [0, 0])
    rollouts = [(group_of(f"Sum {n}?", ["dunno", f"It is ({n % 2}+x."], [-0.7, 0.7]), flat) for n in range(1, 7)]
    window = show(write_run(tmp_path / "run", rollouts))
    steps, prompts = window.locator(".pane .step").all_inner_texts, window.locator(".prompt").all_inner_texts
    assert steps() == ["Step 1", "Step 6"]
    first = window.locator(".group").first
    assert first.locator("th").all_inner_texts() == ["Completion", *REWARDS, "Total", "Advantage", "Tokens"]
    cells = ["It is (1+x.", "1", "0.5", "1.5", "+0.7", "9", "dunno", "0", "0.5", "0.5", "-0.7", "9, cut off"]
    assert first.locator("td").all_inner_texts() == cells

    window.fill("#search", "IS (0+")
    assert (steps(), prompts()) == (["Step 2", "Step 6"], ["Sum 2?", "Sum 6?"])
    assert window.locator("mark").all_inner_texts() == ["is (0+"] * 2
    window.locator(".pane input").first.press("ArrowRight")
    assert prompts() == ["Sum 4?", "Sum 6?"]
    window.select_option("#filter", "flat")
    assert steps() == ["No group matches"] * 2
    window.fill("#search", "")
    assert prompts() == ["Hard?"] * 2


def test_all_text_stays_text(show, tmp_path):
    rollouts = [(group_of(MARKUP, [MARKUP, "\x1b[2J\u202eabc"], [1, -1]),)] * 2
    folder = write_run(tmp_path / "<b>run<a href='x'>", rollouts, names=[MARKUP, "__proto__"], warnings=[MARKUP])
    window = show(folder)
    window.fill("#search", "<img")
    window.locator("[data-metric=reward]").hover()
    window.wait_for_selector(".hoverlayer .legend")

    assert window.locator(".completion").all_inner_texts()[:2] == [MARKUP, "\\u001b[2J\\u202eabc"]
    for place in ("#warnings", "#curves", ".prompt", ".group tr", ".time"):
        assert MARKUP in window.locator(place).first.text_content()
    assert folder.name in window.text_content(".hoverlayer")
    assert window.evaluate("window.ran") is None
    assert window.locator("section img, section a, section b, section script").count() == 0


def test_a_long_run_shows_means_with_their_range(show, tmp_path):
    record(tmp_path / "run", 2000)
    window = show(tmp_path / "run")
    (_, low), (_, high), (_, mean) = lines(window, "entropy")
    assert len(mean) == 400
    assert all(a < b < c for a, b, c in zip(low, mean, high, strict=True))
    window.click("#others summary")
    window.locator("#others .chart").first.scroll_into_view_if_needed()
    window.wait_for_selector("#others .chart .js-line", state="attached")


def test_a_run_that_has_not_made_a_step(show, tmp_path):
    record(tmp_path / "run", 1)
    file = tmp_path / "run/_runlog.jsonl"
    file.write_text(file.read_text().splitlines()[0])
    text = show(tmp_path / "run").inner_text("body")
    assert all(words in text for words in ("running or killed", "No step has been logged", "No groups were recorded"))
