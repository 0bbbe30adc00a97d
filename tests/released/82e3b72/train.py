import os
import sys
import time

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def load(step):
    if rank == 3 and step == 2 and "fail" in sys.argv:
        if attempt:
            os.kill(os.getpid(), 11)
        raise ValueError("batch 2 is empty")


for step in range(3):
    load(step)
    print(f"step {step}")
if sys.argv[1:]:
    time.sleep(600)
