"""`launch exec`."""

import json
import signal

from harness import LAUNCH


def test_each_host_runs_to_its_own_end_and_has_its_status(hosts):
    lab = hosts(3)
    script = """
        case $(hostname) in
          node1) touch failed; exit 3;;
          node2) kill -9 $$;;
          *) until [ -e go ]; do sleep 0.05; done; echo "done${RANK-}"; sleep 999 & ;;
        esac
    """
    job = lab.spawn(LAUNCH, "exec", "--hosts", "node[1-3]:8,nowhere", "--", "sh", lab.write("each.sh", script))
    lab.sh("head", "until [ -e failed ]; do sleep 0.05; done; touch go")
    assert job.ends(137).out == "[node3] done\n"
    leftovers, *statuses = [" ".join(line.split()) for line in job.err.splitlines()]
    assert leftovers == "launch: node3: ended what was left running, since it was idle: sleep"
    assert statuses[:3] == ["launch: node1: exit status 3", "launch: node2: killed by SIGKILL", "launch: node3: ok"]
    assert statuses[3].startswith("launch: nowhere: its name does not resolve.")
    lab.assert_clean()

    lab.sh("head", "mkdir /tmp/only-here")
    job = lab.spawn("env", "-C", "/tmp/only-here", LAUNCH, "exec", "-H", "node1,", "pwd").ends()
    assert (job.out, "lacks the current folder" in job.err) == ("[node1] /tmp/launch-0/exec\n", True)
    assert "--sync" in lab.command("exec", "-H", "node1,", "--cwd", "/tmp/only-here", "pwd", status=125).err


def test_words_stay_data_and_one_quoted_line_is_for_the_shell(here):
    assert here.command("exec", "--no-prefix", "--", "echo", "$HOME; x", "*").out == "$HOME; x *\n"
    assert here.command("exec", "--no-prefix", "--env", "A=b", "echo $A | tr b c").out == "c\n"
    assert json.loads(here.command("ps", "-a", "--json").out) == []


def test_ctrl_c_ends_it(here):
    job = here.spawn(LAUNCH, "exec", "echo up; sleep 999").sees("] up")
    job.signal(signal.SIGINT)
    job.ends(130)
    here.assert_clean()


def test_bad_input_is_named(here):
    assert "no command" in here.command("exec", status=2).err
    assert "--max-restarts is for training jobs" in here.command("exec", "--max-restarts", 1, "ls", status=2).err
    assert "no such program: nosuch" in here.command("exec", "nosuch", status=125).err
    assert "a script" in here.command("./" + here.write("exec", "print('a script')")).out
