"""Plot the sweep of `benchmarks.head`: `python -m benchmarks.head_plot head.json head.png`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

STYLES: dict[str, dict[str, Any]] = {
    "grpokit": {"label": "grpokit", "color": "#0072B2", "marker": "o", "linewidth": 2.5, "zorder": 3},
    "trl": {"label": "TRL, chunked head", "color": "#D55E00", "marker": "s"},
    "liger-triton": {"label": "Liger, triton_grpo_loss", "color": "#009E73", "marker": "^"},
    "liger-fused-linear": {"label": "Liger, fused linear", "color": "#CC79A7", "marker": "v"},
    "torch": {"label": "Plain torch", "color": "#E69F00", "marker": "D"},
    "gemms": {"label": "Three GEMMs alone", "color": "grey", "linestyle": "--"},
}
PANELS = {"ms": "Forward and backward (ms)", "extra_gib": "Extra peak memory (GiB)"}


def plot(report: dict[str, Any]) -> Figure:
    points = sorted(report["sweep"].values(), key=lambda point: point["length"])
    if not points:
        raise SystemExit("The results hold no sweep. Run benchmarks.head with at least one of --lengths.")
    lengths = [point["length"] for point in points]
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for name, style in STYLES.items():
            if name not in points[0]["results"] or (name, key) == ("gemms", "extra_gib"):
                continue
            results = [point["results"][name] for point in points]
            failed = [length for length, result in zip(lengths, results, strict=True) if result.get("out_of_memory")]
            label = style["label"] + (f" (out of memory at {failed[0]:,})" if failed else "")
            axes.plot(lengths, [result.get(key) or float("nan") for result in results], **{**style, "label": label})
        axes.set(xscale="log", xlabel="Tokens in a sequence", title=title)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set_xticks([], minor=True)
        if any(result.get(key) for point in points for result in point["results"].values()):
            axes.set_yscale("log")
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
            axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.grid(alpha=0.3)
    shape = "{sequences} sequences, hidden size {hidden_size:,}, vocabulary {vocab_size:,}".format(**points[0])
    figure.suptitle(f"Head and loss on {report['device']}: {shape}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that benchmarks.head wrote")
    parser.add_argument("image", type=Path, help="the PNG to write")
    arguments = parser.parse_args()
    plot(json.loads(arguments.results.read_text())).savefig(arguments.image, dpi=140)


if __name__ == "__main__":
    main()
