"""Find a checkpoint, check that this run can continue it, and carry the run's own state through it."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from peft import PeftModel

from grpokit.checkpoint import folders, text_only
from grpokit.checkpoint.recipe import Recipe, differences
from grpokit.checkpoint.state import RunState, load_state, save_state
from grpokit.config import GRPOConfig
from grpokit.data.training import TrainingData
from grpokit.distributed import optimizer_state
from grpokit.distributed.ranks import ranks_of
from grpokit.distributed.restarts import is_restart
from grpokit.escaping import notify
from grpokit.model.identity import Identity
from grpokit.model.places import Model
from grpokit.records import Progress

logger = logging.getLogger("grpokit")

_EVALUATION_DUE = "grpokit_evaluation_due"


class Stage(Protocol):
    """The update, which is the one stage with state of its own."""

    def reference_checksum(self, names: Collection[str]) -> int | None: ...

    def save_state(self, folder: Path, step: int) -> None: ...

    def load_state(self, folder: Path, step: int, stored_names: Mapping[str, str]) -> None: ...


@dataclass(kw_only=True)
class Run:
    """One call of `train`: what it trains on, where it started, and how far it is saved."""

    data: TrainingData
    recipe: Recipe
    identity: Identity
    progress: Progress = field(default_factory=Progress)
    checkpoint: Path | None = None  # that it resumed from
    changes: list[str] = field(default_factory=list)  # why it will differ from the run that wrote that
    saved_step: int = 0
    evaluation_due: bool = False  # whether the latest finished step has yet to be evaluated

    def resume(self, folder: Path, model: Model, stage: Stage) -> None:
        """Raises if this run cannot continue the checkpoint's. The Trainer loads weights and optimizer later."""
        is_adapter = isinstance(model, PeftModel)
        check_same_kind(folder, is_adapter, "Use the first run's LoRA settings.")
        names = text_only.stored_names(folder, model)
        if saved := load_state(folder, self.data.schedule):
            _check_reference(folder, saved.reference, stage.reference_checksum(names))
            if saved.identity is not None:
                _check_model(folder, saved.identity, self.identity, is_adapter)
                self.identity = saved.identity
            else:
                _check_logged_model(folder, self.identity)
            self.progress = saved.progress
            self.changes = differences(saved.recipe, self.recipe, text_only.is_text_only(folder, model))
        if not optimizer_state.exists(folder):
            self.changes.append("it holds no optimizer state")
        self.checkpoint = folder
        self.saved_step = int(json.loads((folder / "trainer_state.json").read_text())["global_step"])
        self.evaluation_due = (folder / _EVALUATION_DUE).exists()
        stage.load_state(folder, self.saved_step, names)

    def announce(self) -> None:
        if self.changes:
            changes = "; ".join(self.changes)
            logger.warning("This run will differ from the one that wrote %s: %s.", self.checkpoint, changes)
        if self.checkpoint:
            notify(f"Resuming from {self.checkpoint}, after step {self.saved_step}.")

    def save(self, folder: Path, model: Model, stage: Stage) -> None:
        """On the first rank."""
        reference = stage.reference_checksum(dict(model.named_parameters()))
        save_state(folder, self.data.schedule, RunState(self.progress, self.recipe, reference, self.identity))
        if self.evaluation_due:
            (folder / _EVALUATION_DUE).touch()


def find_checkpoint(resume: str | Path | bool | None, args: GRPOConfig) -> Path | None:
    run, ranks = Path(args.output_dir or "."), ranks_of(args)
    if any(ranks.all_gather(is_restart(run))):  # It goes on from where it got to, whatever it first started from.
        return ranks.on_main(lambda: folders.find("auto", run) or folders.find(resume, run))
    return ranks.on_main(lambda: folders.find(resume, run))


def check_same_kind(folder: Path, adapter: bool, fix: str) -> None:
    """An adapter and a full model cannot resume each other, and in one folder `from_pretrained` would combine them."""
    has_adapter = (folder / "adapter_config.json").is_file()
    if adapter and not has_adapter and any(folder.glob("model*.safetensors")):
        raise ValueError(f"{folder} holds a full model, and this run trains an adapter. {fix}")
    if has_adapter and not adapter:
        raise ValueError(f"{folder} holds an adapter, and this run trains the full model. {fix}")


def _check_reference(folder: Path, saved: int | None, checksum: int | None) -> None:
    if None not in (saved, checksum) and saved != checksum:
        raise ValueError(
            f"{folder} was trained against another KL reference, which is the model that a trainer is built with. "
            "Build it with the run's initial model, in the same dtype."
        )


def _check_model(folder: Path, saved: Identity, given: Identity, is_adapter: bool) -> None:
    if not given.was_saved_by(folder) and given.differs_from(saved, is_adapter):
        raise _another_model(folder, saved.name, given.name)


def _check_logged_model(folder: Path, given: Identity) -> None:
    """grpokit 0.1.0 named the model only in the run's log. A folder of that name that is gone may have moved."""
    try:
        with (folder.parent / "_runlog.jsonl").open("rb") as log:
            first = str(json.loads(log.readline())["model"])
    except (OSError, ValueError, KeyError, TypeError):
        return
    name = given.name.partition("@")[0]
    if not name or given.was_saved_by(folder) or Path(name).resolve() == Path(first).resolve():
        return
    both_on_hub = first.count("/") == 1 and not Path(name).exists()
    if Path(first, "config.json").is_file() or both_on_hub:
        raise _another_model(folder, first, name)


def _another_model(folder: Path, first: str, given: str) -> ValueError:
    trained = repr(first) if first else "a model that was built in the program"
    other = repr(given) if given not in ("", first) else "one with other weights"
    return ValueError(
        f"{folder} continues the training of {trained}, and this run is given another model: {other}. "
        "Give the first run's model to resume, or start a new run in another output_dir."
    )
