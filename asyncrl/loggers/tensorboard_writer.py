"""Writes TensorBoard events without torch's wrapper, so that the process is small."""

import time
from pathlib import Path
from typing import Any


class TensorBoardWriter:
    offset_file_name = ".TensorBoardSink.position"

    def __init__(self, run_directory: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        directory = run_directory / "tensorboard"
        self.is_new = not directory.exists()
        if not self.is_new:  # event files are read in name order, and names contain the second
            time.sleep(1 - time.time() % 1)
        self._writer = EventFileWriter(str(directory), flush_secs=10)
        if not self.is_new:  # purges the events that were logged after the checkpoint
            self._add_event(first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, steps: int, scalars: dict[str, float], videos: dict[str, Path]) -> None:
        values: list[dict[str, Any]] = [
            {"tag": name, "simple_value": value} for name, value in scalars.items()
        ]
        values += [
            {"tag": name, "image": {"encoded_image_string": path.read_bytes()}}
            for name, path in videos.items()
            if path.suffix == ".gif"  # the only video format that TensorBoard displays
        ]
        self._add_event(steps, summary={"value": values})

    def close(self, summary: dict[str, Any]) -> None:
        self._writer.close()

    def _add_event(self, steps: int, **contents: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=steps, **contents))
