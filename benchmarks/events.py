"""Reads TensorBoard's files: each record is a length, a checksum, an event and another checksum."""

from collections import defaultdict
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event

LENGTH_BYTES = 8
CHECKSUM_BYTES = 4


def read_scalars(folder: Path) -> dict[str, list[tuple[float, float]]]:
    """The time and the value of each entry, by name."""
    scalars = defaultdict(list)
    for file in sorted(folder.rglob("events.*")):
        with file.open("rb") as records:
            while header := records.read(LENGTH_BYTES + CHECKSUM_BYTES):
                length = int.from_bytes(header[:LENGTH_BYTES], "little")
                event = Event.FromString(records.read(length))
                records.read(CHECKSUM_BYTES)
                for value in event.summary.value:
                    scalars[value.tag].append((event.wall_time, value.simple_value))
    return scalars
