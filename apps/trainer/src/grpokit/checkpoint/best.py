"""Keep the record of the best checkpoint true when a run is resumed with another metric."""

from pathlib import Path

from transformers import TrainerState

from grpokit.checkpoint import folders
from grpokit.config import GRPOConfig


def choose_best_again(state: TrainerState, args: GRPOConfig) -> None:
    """The stored best value may be a loss, which a reward must not be compared with."""
    if args.metric_for_best_model is None or state.best_global_step is None:
        return
    name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
    values = {int(entry["step"]): entry[name] for entry in state.log_history if name in entry}
    if values.get(state.best_global_step) == state.best_metric:
        return
    kept = folders.listed(Path(args.output_dir or "."))
    steps = [step for step in values if step in kept]
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None
    if steps:
        best = (max if args.greater_is_better else min)(steps, key=values.__getitem__)
        state.best_metric, state.best_global_step, state.best_model_checkpoint = values[best], best, str(kept[best])
