"""What the tests of requeueing and of pre-emption share."""

import time

from harness import wait_until

# Each rank waits for a file of its own, or it could leave on a peer's warning before its own has come.
SAVES = "signal.signal(10, lambda *_: touch(f'warned{RANK}')); print('up'); wait_for(f'warned{RANK}')\n"


def warned(lab):
    return len([*lab.path.glob("warned?")])


def await_the_next_second():
    began = int(time.time())
    wait_until(lambda: time.time() > began + 1.1, "the next second")


def release_when_requeued(lab, job):
    job.sees("is pending (BeginTime)")
    release(lab)


def release(lab):
    """Slurm would hold a requeued job for a while."""
    await_the_next_second()  # slurmd refuses a credential from the second in which it revoked the last one
    lab.sh("head", "scontrol update JobId=1 StartTime=now")
