"""Stopping a run from another process, wherever it is: running, waiting in a queue, or on its way back into one."""

from __future__ import annotations

import time

from ..links.visit import Unreachable
from ..runtime import control_socket
from . import catalogue
from .arrays import Array
from .run import Run
from .run_state import MAY_GO_ON


def stop(run: Run) -> None:
    """Stop a run, and return once it is gone and will not run again."""
    catalogue.check_that_it_answers(run)
    if run.record and run.record.queued:
        run.scheduler.cancel(run.record.own_job_id)
    with run.contact:
        while run.state in MAY_GO_ON:
            try:
                run.contact.ask(control_socket.Stop(), timeout=20)  # its socket closes when all is over
            except TimeoutError:
                continue
            except Unreachable:
                if run.refresh() in MAY_GO_ON and not _cancel_if_its_scheduler_is_ending_it(run):
                    raise
            if run.refresh() in MAY_GO_ON:
                time.sleep(0.2)
    if following := run.next_run():
        stop(following)


def _cancel_if_its_scheduler_is_ending_it(run: Run) -> bool:
    """Cancel a job that its scheduler is already ending, and wait until it is gone. Return False for any other.

    Such a job can no longer be reached, and it may be on its way back into the queue.
    """
    job_id = run.record.own_job_id if run.record else ""
    if not (job_id and any(each.state == "ending" for each in run.scheduler.find(job_id) or ())):
        return False
    run.scheduler.cancel(job_id)
    while run.refresh() in MAY_GO_ON:
        time.sleep(0.2)
    return True


def cancel_waiting_tasks(array: Array) -> list[Run]:
    """Cancel an array's waiting tasks, and return the runs of the tasks that still go on.

    The waiting ones would otherwise start as the others are stopped.
    """
    found = array.scheduler.find(array.array_id)
    if found is None or any(each.state == "waiting" for each in found):
        array.scheduler.cancel(array.array_id, only_if_waiting=True)
    return catalogue.going_on(catalogue.named(array.array_id)[0])
