"""`--keep best` after the last step. It may not cost the run."""

from dreamtune.progress.reporter import only_warning
from dreamtune.progress.stopping import Stopped, Watch
from dreamtune.run.ledger import Ledger, read_ledger
from dreamtune.run.plan import Plan
from dreamtune.run.scores import note_kept
from dreamtune.run.state import note_activity
from dreamtune.settings import MemorySettings
from dreamtune.settings.evaluate import EvaluateSettings


def choose_result(plan: Plan, watch: Watch) -> None:
    """Makes the best checkpoint the result, if the command asks for that or an earlier one did."""
    with only_warning("The checkpoints were not compared, so the result is the last step's", watch):
        note_kept(Ledger(plan.run, watch))
        written = read_ledger(plan.run)
        if written.result and written.result.why == "best":  # an earlier choice stands, as it may have been by eye
            if written.lacks_result():
                from dreamtune.run.keeping import keep

                keep(Ledger(plan.run, watch), written.result.step, "best")
        elif plan.settings.keep == "best":
            _keep_best(plan, watch)


def _keep_best(plan: Plan, watch: Watch) -> None:
    from dreamtune.evaluation.scoring import score_run

    runtime = plan.runtime
    hardware = plan.settings.part(MemorySettings, device=str(runtime.device))
    settings = EvaluateSettings(run=str(plan.run.path), keep="best", **vars(hardware))
    runtime.reclaim()
    note_activity(plan.run, "scoring")
    watch.deferring = False  # all is saved, so a request to stop need not wait
    try:
        score_run(plan.run, settings, watch)
    except Stopped:
        raise Stopped("Stopped while comparing checkpoints. Training is done, and the same command goes on.") from None
    finally:
        watch.deferring = True
