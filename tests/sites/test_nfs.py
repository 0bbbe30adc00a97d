"""What only a real NFS shows. Run with --nfs."""

import json
import random
import re
import sys

import pytest
from preprocessing import MAPS, Project

from launcher.node.prepare.visibility import MOST_ENTRIES

WITH_DIR = ("--prepare", "prep.py", "--prepare-dir", "cache")
# A client looks up all names in a folder that has changed, so `old` itself must not.
PATHS = ["cache/new", "cache/old/deep/new", "cache/made/new", "cache/old/grown", "cache/mapped"]
BUILD = f"""
    import mmap
    def build():
        os.makedirs("cache/made", exist_ok=True)
        for path in {PATHS[:-1]}:
            with open(path, "w") as file: file.write("whole")
        with open("cache/mapped", "w+b") as file:
            file.truncate(5)
            view = mmap.mmap(file.fileno(), 5)
        view[:] = b"whole"
        return view
"""
SHOW = f"print(json.dumps([os.path.exists(p) and [os.path.getsize(p), open(p).read()] for p in {PATHS}]))"
WHOLE = [[5, "whole"]] * len(PATHS)
HELD = "print('working'); wait_for('go')"


@pytest.fixture
def lab(hosts, request):
    assert request.config.option.nfs
    return hosts(4)


def look_too_early(lab, host):
    lab.sh("node1", "mkdir -p cache/old/deep; echo >cache/old/grown")
    lab.sh(host, f"ls -lR cache/; stat {' '.join(PATHS)} || true")


def requests_made(lab, host):
    counts = re.findall(r"^\s+[A-Z_]+: (\d+) ", lab.sh(host, "cat /proc/self/mountstats").split("fstype nfs")[1], re.M)
    return sum(map(int, counts))


def test_every_rank_sees_all_that_was_prepared(lab):
    look_too_early(lab, "node2")
    lab.script(BUILD + "    build()", "prep.py")
    job = lab.launch("--hosts", "node[1-2]", *WITH_DIR, lab.script(SHOW))
    assert job.said() == {0: WHOLE, 1: WHOLE}


def test_so_does_a_job_that_skips_anothers_work(lab):
    look_too_early(lab, "node2")
    lab.script(BUILD + "    build()", "prep.py")
    lab.launch("--hosts", "node1,", *WITH_DIR, lab.script(SHOW))
    job = lab.launch("--hosts", "node2,", *WITH_DIR, "train.py")
    assert ("skipped" in job.err, job.said()) == (True, {0: WHOLE})


def test_so_does_every_caller_of_once_per_machine(lab):
    look_too_early(lab, "node2")
    calling = """
    import launcher
    kept = []
    if RANK: os.path.exists("cache/new"); wait_for("begun")
    launcher.once_per_machine(lambda: (touch("begun"), kept.append(build())), dir="cache")
    if not RANK: wait_for("shown")  # its own look would send the server what it has mapped
    """
    job = lab.launch("--hosts", "node[1-2]", lab.script(f"{BUILD}{calling}{SHOW}; touch('shown')"))
    assert job.said() == {0: WHOLE, 1: WHOLE}


def test_a_folder_that_a_host_has_just_missed(lab):
    lab.sh("node2", "stat cache/a/b || true")
    lab.script("touch('cache/a/b/data')", "prep.py")
    options = "--prepare", "prep.py", "--prepare-dir", "cache/a/b"
    job = lab.launch("--hosts", "node[1-2]", *options, lab.script("open('cache/a/b/data')"))
    assert "finished on node1 in" in job.err


def test_a_huge_folder_is_waited_for_rather_than_checked(lab):
    lab.control("mount", "node2", f"{lab.machines.options},actimeo=8")
    share = f"/mnt/nfs/{lab.path.name}"
    lab.sh("files", f"mkdir {share}/many; cd {share}/many; seq {MOST_ENTRIES} | xargs touch")
    lab.script(f"wait_for('looked'); touch('{share}/many/new')", "prep.py")
    job = lab.start(
        "-H", "node[1-2]", "--prepare", "prep.py", "--prepare-dir", share, lab.script(f"open('{share}/many/new')")
    )
    lab.sh("node2", f"stat {share}/many/new || touch looked")
    assert "waiting up to 9 s for NFS's caches" in job.ends().err
    assert requests_made(lab, "node2") < MOST_ENTRIES / 10


@pytest.mark.parametrize("options", ["", ",nolock"])
def test_a_waiter_names_the_worker_and_asks_ever_less_of_the_server(lab, options):
    if options:
        for host in ("node1", "node2"):
            lab.control("mount", host, "vers=3" + options)
    words = "--prepare", lab.script(HELD, "prep.py"), "--prepare-dir", f"/mnt/nfs/{lab.path.name}", lab.script("")
    first = lab.start("--hosts", "node1,", *words).sees("working")
    second = lab.start("--hosts", "node2,", *words).sees("still waiting for the preprocessing of job")
    before = requests_made(lab, "node2")
    second.sees("on node1) (4")  # the next such line, half a minute later
    assert requests_made(lab, "node2") - before < 300
    (lab / "go").touch()
    assert ("skipped" in second.ends().err, "working" in second.out, first.wait()) == (True, False, 0)


def test_a_host_that_dies_at_work_does_not_block_the_folder(lab):
    lab.script("print('working'); os.uname()[1] == 'node1' and time.sleep(999)", "prep.py")
    lab.start("--hosts", "node1,", "--node-timeout", 5, *WITH_DIR, lab.script("")).sees("working")
    lab.control("crash", "node1")
    job = lab.launch("--hosts", "node2,", *WITH_DIR, "train.py")
    assert re.search(r"on node1\) has fallen silent", job.err)
    assert re.search(r"still waiting for the preprocessing of job \S+ \(pid \d+ on node1\)", job.err)
    assert "finished on node2" in job.err


def test_claims_that_come_and_go_never_fail_their_readers(lab):
    lab.script("""
        from launcher.node.prepare.folder import SharedFolder
        folder = SharedFolder("cache/.launch", None, "test", print)
        touch(os.uname()[1])
        for other in "1234": wait_for("node" + other)
        for turn in range(40):
            folder.lock()
            os.mkdir("inside"); folder.claims.make("use"); os.rmdir("inside")
            folder.unlock()
            folder.claims.of_others("use")
            folder.release()
        print(json.dumps([turn]))
    """)
    started = [lab.spawn(sys.executable, "train.py", host=host) for host in lab.machines.nodes]
    assert [json.loads(each.ends().out.splitlines()[-1]) for each in started] == [[39]] * 4


@pytest.mark.parametrize("change", ["rm data", "echo >other; mv other data"])
def test_a_mapped_file_that_another_host_takes_away(lab, change):
    lab.sh("files", f"truncate -s 64M /mnt/nfs/{lab.path.name}/data")
    lab.script("""
        import mmap
        with open("cache/data", "rb") as file: view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        print("mapped"); wait_for("go"); print(view[-1])
    """)
    job = lab.start("--hosts", "node1,", "train.py").sees("mapped")
    lab.sh("node2", f"cd cache; {change}")
    (lab / "go").touch()
    if "vers=3" not in lab.machines.options:  # the server keeps a file that a client has open
        assert job.ends().out.endswith("] 0\n")
        return
    verdict = job.ends(135).verdict
    assert (verdict["kind"], verdict["measured"]) == ("sigbus-mapped-file", True)
    assert "/data was replaced or removed on the file server" in verdict["evidence"][0]


@pytest.mark.timeout(900)
def test_the_map_of_real_datasets_is_redone_for_any_change_that_another_host_makes_and_for_no_other(lab):
    chance, corpus, unwanted = random.Random(0), {"a": "the cat", "b": "a dog"}, ["the"]
    lab.env |= {"HF_HOME": str(lab / "cache/hf"), "HF_HUB_OFFLINE": "1"}
    project = Project(lab, "mk.py", "--hosts", "node1,", folder="cache/out", work=MAPS)
    lab.write("helper.py", "END = ''")
    (lab / "stopwords").symlink_to("cache/stopwords")

    def put(name, text):
        corpus[name] = text
        lab.sh("node2", f"echo {text} >cache/corpus/{name}.txt")

    def remove():
        lab.sh("node2", f"rm cache/corpus/{(name := chance.choice(sorted(corpus)))}.txt")
        del corpus[name]

    def stop_another_word():
        unwanted.append(corpus[chance.choice(sorted(corpus))].split()[-1])
        lab.sh("node2", f"printf '{' '.join(unwanted)}' >cache/stopwords")

    changes = [
        lambda: put(chance.choice(sorted(corpus)), "an owl"),
        lambda: put("c", "the ant"),
        remove,
        stop_another_word,
        lambda: lab.sh("node2", ": >cache/out/text"),
    ]
    harmless = [
        lambda: lab.sh("node2", "touch cache/stopwords cache/corpus/*.txt"),
        lambda: lab.sh("node2", "echo >cache/corpus/notes.md; echo >cache/out/checkpoint"),
        lambda: project.env.update(WANDB_NAME="other", PBS_JOBID="7"),
    ]
    lab.sh("node2", "mkdir cache/corpus; printf the >cache/stopwords")
    for name, text in corpus.items():
        put(name, text)
    assert project.redone()
    for step in chance.sample(changes + harmless, 8):
        step()
        assert project.redone() == (step in changes), ((changes + harmless).index(step), project.said)
        rows = [" ".join(word for word in corpus[name].split() if word not in unwanted) for name in sorted(corpus)]
        assert json.loads(lab.sh("node3", "cat cache/out/text")) == [*rows, " ".join(unwanted)]
