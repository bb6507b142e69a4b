"""Per-epoch metrics: the record that early stopping reads, and its JSON lines and TensorBoard logs."""

import functools
import importlib
import json
import sys
import threading
import time
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxcovid.runtime import storage, threads

Epoch = dict[str, float]
LINES, EVENTS = "metrics.jsonl", "events.out.tfevents.jaxcovid"
SECONDS, WAITED = "_seconds", "_waited"


@dataclass
class History:
    """A member's training so far.

    Attributes:
        running: Of the epoch in progress: its images, summed metrics, and seconds by the clock.
    """

    epochs: list[Epoch] = field(default_factory=list)
    running: Epoch = field(default_factory=dict)

    @property
    def best(self) -> int:
        """The index of the first epoch with the least validation loss."""
        return min(range(len(self.epochs)), key=lambda i: self.epochs[i]["validation_loss"])

    @property
    def epochs_since_best(self) -> int:
        return len(self.epochs) - 1 - self.best if self.epochs else 0

    def add(self, totals: dict[str, Any]) -> None:
        self.running |= {name: self.running.get(name, 0) + float(totals[name]) for name in totals}

    def end_epoch(self, validation: Epoch, devices: int) -> None:
        images, seconds, waited = map(self.running.pop, ("images", SECONDS, WAITED))
        means = {name: total / images for name, total in self.running.items()}
        means |= {name: float(value) for name, value in validation.items()}
        speed = {"images_per_second": images / seconds, "waiting_for_data": waited / seconds}
        self.epochs.append({"epoch": len(self.epochs) + 1, **means, **speed, "devices": devices})
        self.running = {}


class Logs:
    """Writes `<folder>/metrics.jsonl` and TensorBoard events beside it, each epoch once."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._written = folder, 0
        # A resumed run writes its whole history again, without the epochs that it lost.
        (folder / EVENTS).unlink(missing_ok=True)
        # SummaryWriter's own thread would die with a traceback on a full disk.
        self._events = _tensorboard().record_writer.RecordWriter(str((folder / EVENTS).absolute()))
        self._write(file_version="brain.Event:2")

    def update(self, history: History) -> None:
        lines = "".join(json.dumps(epoch) + "\n" for epoch in history.epochs)
        storage.write_text(self.folder / LINES, lines)
        for epoch in history.epochs[self._written :]:
            values = [
                {"tag": name, "simple_value": epoch[name]} for name in epoch if name != "epoch"
            ]
            self._write(step=int(epoch["epoch"]), summary={"value": values})
        self._written = len(history.epochs)
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def _write(self, **fields: Any) -> None:
        event = _tensorboard().proto.event_pb2.Event(wall_time=time.time(), **fields)
        self._events.write(event.SerializeToString())


@threads.first_call_alone
@functools.cache
def _tensorboard() -> Any:
    """Where PyTorch is installed, tensorboardX would spend seconds importing it for one annotation."""
    thread = threading.current_thread()

    def find_spec(name: str, *_: Any) -> None:
        if name == "torch" and threading.current_thread() is thread:
            raise ModuleNotFoundError(name)

    # New lists, since another thread may be going through the old one.
    finder: Any = types.SimpleNamespace(find_spec=find_spec)
    sys.meta_path = [finder, *sys.meta_path]
    try:
        return importlib.import_module("tensorboardX")
    finally:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
