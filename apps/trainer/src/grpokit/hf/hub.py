"""What a trainer sends to the Hub: its model and its card, and never the rest of its folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.utils import PushInProgress

from grpokit.checkpoint.model_files import ModelWriter
from grpokit.checkpoint.output import OutputFolder
from grpokit.checkpoint.upload import (
    Files,
    base_files,
    checkpoint_files,
    model_files,
    public_files,
    upload,
    usual_model_files,
)
from grpokit.reporting import model_card
from grpokit.reporting.model_card import Card


class Hub:
    def __init__(self, trainer: Trainer, writer: ModelWriter, output: OutputFolder) -> None:
        self.card = Card()
        self._trainer: Any = trainer
        self._writer = writer
        self._output = output

    def open(self, token: str | None, private: bool | None, card: Mapping[str, Any]) -> None:
        """Create the repository, if the trainer has not."""
        trainer = self._trainer
        self.card = self.card.updated(**card)
        trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
        if trainer.hub_model_id is None:
            if private is not None:
                trainer.args.hub_private_repo = private
            trainer.init_hf_repo(token=token)

    def push_model(self, *, blocking: bool, **options: Any) -> Any:
        """On the first rank, once the model is saved in the run's folder."""
        if running := getattr(self._trainer, "push_in_progress", None):
            running.wait_until_done()
        names = self._output.model_files or usual_model_files(self._output.path)
        if not any(name.endswith((".safetensors", ".bin")) and name != "training_args.bin" for name in names):
            raise ValueError(f"save_model wrote no weights to {self._output.path}, so there is nothing to upload.")
        return self._upload(self._model_files(self._output.path, names), blocking, **options)

    def push_checkpoint(self, folder: Path, names: Sequence[str]) -> None:
        """In the background, as far as `hub_strategy` asks for it. `names` are the model's files."""
        trainer, args = self._trainer, self._trainer.args
        if not trainer.is_world_process_zero() or args.hub_strategy == "end":
            return
        running = trainer.push_in_progress
        if running is not None and not running.is_done() and not args.hub_always_push:
            return
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        message = f"Step {trainer.state.global_step}"
        jobs = [self._upload(self._model_files(folder, names), False, commit_message=message)]
        if args.hub_strategy != "every_save":
            place = folder.name if args.hub_strategy == "all_checkpoints" else "last-checkpoint"
            options = {"commit_message": f"{message}, checkpoint", "path_in_repo": place}
            jobs.append(self._upload(checkpoint_files(folder, self._base), False, **options))
        trainer.push_in_progress = running or PushInProgress()
        trainer.push_in_progress.jobs.extend(jobs)

    @property
    def _base(self) -> str | None:
        """The repository itself, if the adapter's base model exists nowhere else."""
        return self._trainer.hub_model_id if self._writer.own_base else None

    def _model_files(self, folder: Path, names: Sequence[str]) -> Files:
        tensorboard = "tensorboard" in (self._trainer.args.report_to or ())
        return {
            **public_files(self._output.path, tensorboard=tensorboard),
            **(base_files(self._writer.own_base) if self._writer.own_base else {}),
            **model_files(folder, names, self._base),
            model_card.NAME: self._card(),
        }

    def _card(self) -> bytes:
        """A README.md without a card's front matter may be a private project's."""
        readme = self._output.path / model_card.NAME
        if readme.is_file() and (text := readme.read_bytes()).startswith(b"---"):
            return text
        return self.card.text(self._trainer).encode()

    def _upload(self, files: Files, blocking: bool, **options: Any) -> Any:
        args = self._trainer.args
        defaults = {"repo_id": self._trainer.hub_model_id, "token": args.hub_token, "revision": args.hub_revision}
        given = {name: value for name, value in options.items() if value is not None}
        return upload(files, self._output.path, blocking=blocking, **defaults | given)
