"""A run's folder: one process at a time writes to it, and what is in it already is never lost."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock
from safetensors import SafetensorError

from grpokit.checkpoint import folders
from grpokit.checkpoint.lock import lock_folder
from grpokit.checkpoint.placing import file_names, holds_model, placed_in
from grpokit.config import GRPOConfig
from grpokit.distributed import restarts
from grpokit.distributed.ranks import Ranks
from grpokit.escaping import notify

WriteModel = Callable[[str], None]  # fills an empty folder

SPARE_FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "grpokit")
WRITE_ERRORS = (OSError, RuntimeError, SafetensorError)  # torch reports a full disk as a RuntimeError.


class OutputFolder:
    def __init__(self, args: GRPOConfig, ranks: Ranks) -> None:
        self._args = args
        self._ranks = ranks
        self.model_files: list[str] = []  # the names of those that the latest save put into it
        self._lock: BaseFileLock | None = None
        self._saved_model = False  # whether a model in it is this trainer's own
        self._continues = False  # whether this trainer has resumed the run in it

    @property
    def path(self) -> Path:
        return Path(self._args.output_dir or ".")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Around `train`. The lock lasts beyond it if the model has yet to be saved."""
        self._ranks.on_main(self._take_lock)
        try:
            yield
        finally:
            self.unlock_if_filled()

    def unlock_if_filled(self) -> None:
        """Until the folder holds a result, only the lock keeps another run out of it."""
        if self._lock is not None and (holds_model(self.path) or folders.listed(self.path)):
            self._lock.release()
            self._lock = None

    def check_free(self, checkpoint: Path | None) -> None:
        """Raise if a run from this checkpoint, or from none, would overwrite something."""
        overwrite, own_model = self._args.overwrite_output_dir, self._saved_model
        self._ranks.on_main(lambda: folders.check_free(self.path, checkpoint, overwrite=overwrite, own_model=own_model))

    def start_run(self, checkpoint: Path | None) -> None:
        self._continues = folders.continues(self.path, checkpoint)
        if self._args.overwrite_output_dir and not self._continues:
            self._ranks.on_main(lambda: folders.remove_all(self.path))
        restarts.claim(self.path, self._ranks)

    def save_model(self, folder: Path, write: WriteModel) -> None:
        """On the first rank. It replaces a model in another folder, and in this one only that of its own run."""
        is_output = folder.resolve() == self.path.resolve()
        is_ours = self._saved_model or self._continues or self._args.overwrite_output_dir
        replace = holds_model(folder) and not folders.holds_other_config(folder) and (is_ours or not is_output)
        try:
            with placed_in(folder, replace=replace) as staging:
                write(str(staging))
                if is_output:
                    self.model_files = file_names(staging)
        except WRITE_ERRORS as error:
            kept = self.spare_copy(write)
            raise folders.SaveError(f"The model could not be written to {folder}: {error}. {kept}") from error
        self._saved_model |= is_output

    def spare_copy(self, write: WriteModel) -> str:
        """After a failed save, try other disks. Returns a sentence that says where the model is."""
        for place in (SPARE_FOLDER, Path(tempfile.gettempdir())):
            with suppress(*WRITE_ERRORS), ExitStack() as on_failure:
                place.mkdir(parents=True, exist_ok=True)
                spare = Path(tempfile.mkdtemp(prefix="saved-model-", dir=place))
                on_failure.callback(spare.rmdir)
                with placed_in(spare, replace=False) as staging:
                    write(str(staging))
                on_failure.pop_all()
                return f"The trained model is in {spare} instead: move it to a lasting place."
        return f"Nor could it be written to {SPARE_FOLDER}. In Python, make room and call save_model again."

    @contextmanager
    def new_checkpoint(self, step: int, last_saved: int) -> Iterator[Path]:
        """Give all ranks a folder to fill, which becomes the checkpoint once all have done so."""
        with self._ranks.together(), ExitStack() as on_main:
            self._ranks.on_main(lambda: self._abandon_after(last_saved))
            yield self._ranks.on_main(lambda: on_main.enter_context(folders.staged(self.path, step)))
            self._ranks.barrier()

    def is_new_checkpoint(self, folder: Path) -> bool:
        return folder.parent == self.path / folders.STAGING

    def rotate(self, step: int, best_step: int | None) -> None:
        self._ranks.on_main(lambda: folders.rotate(self.path, step, self._args.save_total_limit, best_step))

    def _take_lock(self) -> None:
        lock = lock_folder(self.path)
        if self._lock is not None:
            self._lock.release()
        self._lock = lock

    def _abandon_after(self, step: int) -> None:
        """Later checkpoints exist if the run was taken back to an earlier one."""
        for later, folder in folders.listed(self.path).items():
            if later > step:
                notify(f"{folder} is now {folders.set_aside(folder, 'abandoned').name}.")
