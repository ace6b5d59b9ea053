"""Fits an old command's processes, devices and precision to this machine. The total batch stays as it was."""

import os

from dreamtune.distributed.rank import Rank
from dreamtune.dropin.flags import Given
from dreamtune.dropin.translation import Job
from dreamtune.errors import DreamtuneError
from dreamtune.settings import HardwareSettings
from dreamtune.settings.engines import ENGINES


def asked_processes(launch: Given, given: Given) -> int:
    if (launched := Rank.launched().size) > 1:
        launch.mark_used("multi_gpu")
        given.mark_used("distributed")
        return launched
    if launch["num_machines"] > 1:
        raise DreamtuneError(
            "With --num_machines or --nnodes above 1, keep the launcher, and put -m dreamtune before the script's name."
        )
    if launch["num_processes"] == 1:
        return 1
    several = launch["multi_gpu"] or given["distributed"]
    if launch["num_processes"] or not several:
        return int(launch["num_processes"] or 1)
    from dreamtune.runtime.device import devices

    if (count := len(devices(_device(launch, None)))) == 1:
        given.notes.append(
            f"Not needed: --{'multi_gpu' if launch['multi_gpu'] else 'distributed'} (there is one device)."
        )
    return count


def fit_to_devices(job: Job, launch: Given) -> None:
    from dreamtune.runtime.device import Runtime, devices

    options, notes, launched = job.options, job.given.notes, Rank.launched().size
    allowed = devices(_device(launch, job.cards))
    # On a CPU processes gain little, and on Windows they would risk a network library for it.
    room = (os.cpu_count() or 1) if allowed[0].type == "cpu" and os.name != "nt" else len(allowed)
    engine = ENGINES.get(options.get("engine", "torch"), ENGINES["torch"])  # Settings refuses an unknown name
    if not engine.allows("processes", room):
        room = 1
    processes = launched if launched > 1 else max(n for n in range(1, room + 1) if job.processes % n == 0)
    if job.processes % processes:
        raise DreamtuneError(f"The launcher started {processes} processes, and the command asks for {job.processes}.")
    if processes < job.processes:
        options["accumulate"] *= job.processes // processes
        notes.append(f"The work of {job.processes} processes is done by {processes}, with the same total batch.")
    options["processes"] = processes
    if processes == 1:
        options.pop("shard", None)
    if launch["cpu"]:
        options["device"] = "cpu"
    elif [device.index for device in allowed] not in ([None], list(range(len(allowed)))):
        options["device"] = f"{allowed[0].type}:{','.join(str(device.index) for device in allowed[:processes])}"
    runtime = Runtime.choose(HardwareSettings(device=str(allowed[Rank.launched().local_rank % len(allowed)])))
    if engine.uses_torch_device and not runtime.runs_well_in(options["precision"]):
        notes.append(f"{runtime.describe()} has no usable {options['precision']}. Training in {runtime.precision}.")
        options["precision"] = "auto"


def _device(launch: Given, cards: str | None) -> str:
    """A list that counts up from 0 names no card in particular, so it also suits a machine with fewer."""
    if launch["cpu"] or launch["device"]:
        return str(launch["device"] or "cpu")
    cards = cards or launch["gpu_ids"] or "all"
    numbers = [card.strip() for card in cards.split(",") if card.strip()]
    return "auto" if numbers in (["all"], [str(n) for n in range(len(numbers))]) else f"cuda:{','.join(numbers)}"
