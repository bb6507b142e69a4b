"""Per-epoch metrics: the record that early stopping reads, and its JSON lines and TensorBoard logs."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from jaxcovid import storage

Epoch = dict[str, float]


@dataclass
class History:
    """A member's training so far.

    Attributes:
        running: Loss, right answers, images and seconds of the epoch in progress.
    """

    epochs: list[Epoch] = field(default_factory=list)
    running: list[float] = field(default_factory=lambda: [0.0] * 4)

    @property
    def best(self) -> int:
        """The index of the first epoch with the least validation loss."""
        return min(range(len(self.epochs)), key=lambda i: self.epochs[i]["validation_loss"])

    @property
    def epochs_since_best(self) -> int:
        return len(self.epochs) - 1 - self.best if self.epochs else 0

    def add(self, *amounts: float) -> None:
        self.running = [
            total + float(new) for total, new in zip(self.running, amounts, strict=True)
        ]

    def end_epoch(self, validation_loss: float, validation_accuracy: float) -> None:
        loss, right, images, seconds = self.running
        self.epochs.append(
            {
                "epoch": len(self.epochs) + 1,
                "loss": loss / images,
                "accuracy": right / images,
                "validation_loss": validation_loss,
                "validation_accuracy": validation_accuracy,
                "images_per_second": images / seconds,
            }
        )
        self.running = [0.0] * 4


class Logs:
    """Writes `<folder>/metrics.jsonl` and TensorBoard events beside it, each epoch once."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX import SummaryWriter

        # A resumed run writes its whole history again, without the epochs that it lost.
        storage.remove(folder)
        self.folder, self._written = folder, 0
        self._events = SummaryWriter(str(folder.absolute()))

    def update(self, history: History) -> None:
        lines = "".join(json.dumps(epoch) + "\n" for epoch in history.epochs)
        storage.write_text(self.folder / "metrics.jsonl", lines)
        for epoch in history.epochs[self._written :]:
            for name in epoch.keys() - {"epoch"}:
                self._events.add_scalar(name, epoch[name], int(epoch["epoch"]))
        self._written = len(history.epochs)
        self._events.flush()

    def close(self) -> None:
        self._events.close()
