"""Reads TensorBoard's files: each record is a length, a checksum, an event and another checksum."""

from collections import defaultdict
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event


def read_scalars(folder: Path) -> dict[str, list[tuple[float, float]]]:
    """The time and the value of each entry, by name."""
    found = defaultdict(list)
    for file in sorted(folder.rglob("events.*")):
        with file.open("rb") as records:
            while header := records.read(12):
                event = Event.FromString(records.read(int.from_bytes(header[:8], "little") + 4)[:-4])
                for value in event.summary.value:
                    found[value.tag].append((event.wall_time, value.simple_value))
    return found
