"""How much memory encoding texts takes, and how the encoders are kept so that it fits. They are never quantised."""

from functools import cached_property

from dreamtune.memory.weights import HOST_ALLOWANCE, NARROW_RING_LAYERS, Weights
from dreamtune.models.footprint import SLACK, Footprint
from dreamtune.models.memory_plan import Storage
from dreamtune.runtime.device import Runtime

RESIDENT_SHARE = 0.8  # of the room that is left; a longer text or a larger reference than foreseen may need the rest


class TextEncoding:
    def __init__(self, footprint: Footprint, runtime: Runtime) -> None:
        self._footprint = footprint
        self._runtime = runtime
        self._encoders = [Weights(footprint, part, runtime) for part in footprint.source.text_encoders]
        self._working_bytes = SLACK * runtime.dtype.itemsize * footprint.text_encoding()
        if footprint.references:  # a prompt's references are encoded along with it
            vae_values = footprint.parameters("vae") + SLACK * footprint.encoding()
            self._working_bytes += runtime.wide_dtype.itemsize * vae_values

    def on_device(self, storage: Storage) -> float:
        """Returns the most that encoding takes, beside the workspace. All of a model's encoders are loaded at once."""
        weight_bytes = sum(each.on_device(storage) for each in self._encoders)
        return self._working_bytes + weight_bytes + max(each.in_passing(storage) for each in self._encoders)

    def on_host(self, storage: Storage) -> float:
        if not storage.ring:
            return 0
        return HOST_ALLOWANCE + sum(each.on_host(storage) for each in self._encoders)

    def choose(self, budget: float, host: float) -> Storage:
        """Returns the fastest storage within `budget` on the device and `host` in system memory, or the leanest."""
        may_run_in_the_step = self._footprint.source.family.trains_text
        if may_run_in_the_step or self.on_device(Storage()) <= budget:
            return Storage()
        if self._runtime.can.own_memory:
            room = max(0, budget - self.on_device(Storage(resident=0, ring=self._ring)))
            streamed = Storage(resident=int(RESIDENT_SHARE * room / len(self._encoders)), ring=self._ring)
            if self.on_host(streamed) <= host:
                return streamed
        return Storage(from_files=True)

    @cached_property
    def _ring(self) -> int:
        """Any layer can pass through it."""
        footprint = self._footprint
        shapes = [shape for part in footprint.source.text_encoders for shape in footprint.linear_shapes(part).values()]
        return NARROW_RING_LAYERS * self._runtime.dtype.itemsize * max(shape.numel() for shape in shapes)
