"""The prompts of a run, by their place in it."""

from dataclasses import dataclass

from grpokit.data.prompts import DatasetRows, PromptReader
from grpokit.data.schedule import Schedule
from grpokit.records import Prompt


@dataclass(frozen=True)
class TrainingData:
    rows: DatasetRows
    schedule: Schedule
    reader: PromptReader

    def prompts(self, first: int, count: int) -> list[Prompt]:
        """Places count through all epochs, end to end."""
        return self.reader.read(self.rows, self.schedule.draw(range(first, first + count)))
