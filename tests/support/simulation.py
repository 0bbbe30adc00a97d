"""What a pretend agent says, for the tests of the state machine and for scripts/scale."""


def facts(name, ranks):
    return {
        "hostname": name, "machine": name, "ranks": ranks, "gpus": 0, "busy_gpus": [], "script": "s", "command": "c",
        "versions": {"python": "3", "torch": "2", "deepspeed": ""}, "disk": None, "open_files": 65536,
        "shm": {"size": 1 << 34, "free": 1 << 34, "writable": True}, "locked_memory": None, "infiniband": False,
    }  # fmt: skip


def evidence(error=""):
    text = (
        f'Traceback (most recent call last):\n  File "train.py", line 9, in step\n    f()\n{error}\n' if error else ""
    )
    return {
        "exception": text, "exit_traceback": "", "crash": "", "record": "", "stderr": text, "stdout": "",
        "lines_after": 0, "shimmed": True, "torch": "", "shm": None, "files": [], "oom": None, "peak": 0,
    }  # fmt: skip


def exited(rank, returncode, stopped=False, raised=False):
    explained = returncode and not stopped and not raised
    return {
        "type": "exited",
        "rank": rank,
        "returncode": returncode,
        "stopped": stopped,
        "cut_short": False,
        "evidence": evidence() if explained else None,
    }


def routine_answer(question):
    """Return a healthy agent's answer to a question that has only one."""
    routes = [{"address": address, "own": "10.0.0.2", "remote": address} for address in question.get("addresses", ())]
    return {
        "listen": {
            "type": "listening",
            "port": 20000 + len(question.get("avoid", ())),
            "addresses": ["10.0.0.1"],
            "nonce": "n",
            "error": "",
        },
        "probe": {"type": "probed", "reached": routes, "error": ""},
        "mark": {"type": "marked"},
        "look": {"type": "looked", "first": 0},
        "verify": {"type": "prepared", "token": "t", "skipped": True, "trouble": None},
        "dump": {"type": "stacks", "number": 0, "ranks": []},
    }.get(question["type"])
