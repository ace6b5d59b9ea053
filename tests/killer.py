"""Kills training runs at random moments and starts them again. Forking saves importing torch each time.

python -m tests.killer OPTIONS_AS_JSON KILLS
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import dreamtune
from dreamtune.run.folder import RunFolder

options, kills = json.loads(sys.argv[1]), int(sys.argv[2])
rng, runs = random.Random(0), 0


def train(output):
    os.environ["DREAMTUNE_CACHE"] = f"{output}-cache"  # so that kills also fall in caching and in making class images
    dreamtune.train(output=output, reporter=dreamtune.Reporter(), **options)


train("warm-up")
began = time.monotonic()
train("unbroken")
whole = time.monotonic() - began
while kills:
    output, runs, reached = f"killed-{runs}", runs + 1, 0
    while True:
        if not (child := os.fork()):
            train(output)
            os._exit(0)
        if kills:
            time.sleep(rng.uniform(0, 0.6) * whole)
            os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), status
        before, reached = reached, max(RunFolder(Path(output)).checkpoint_steps(), default=0)
        assert reached >= before
        if status == 0:
            break
        kills -= 1
