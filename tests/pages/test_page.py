"""The page of `launch report --html`, in a real browser."""

import json
import random
import re

import pytest
from browser import chromium
from harness import wait_until

from launcher.archive import series
from launcher.archive.series import Point, RankTime, Series, Span
from launcher.control.usage import Usage
from launcher.pages.charts import rates

MARKUP = "</script><img src=x onerror=alert(1)><a href='//example.com'>&amp;{{7*7}}</a>"
SECRETS = "hunter2hunter2", "hf_" + "a1B2" * 8, "printed1234secret", "incode1234secret", "opaquevalue", "defaultpw"
KEYS = "3f9a" * 10, "MIIEow+IBAAKCAQ/EA7x2kQ9z" * 3  # as W&B's, and a line of a private one
JOB = f"""
    import torch
    class Samples:
        def __len__(self): return 10**6
        def __getitem__(self, index): time.sleep(0.1); return index
    def odd(): time.sleep(0.1)
    odd.__code__ = odd.__code__.replace(co_name="<b>bold</b>")
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
    print(os.environ["DB_PASSWORD"], os.environ["THING"] + ".")
    print(open("token").read(), dict(api_key=open("key").read()), {MARKUP!r})
    for step, _ in zip(range(25), torch.utils.data.DataLoader(Samples(), 2, num_workers=1)):
        optimizer.step(); odd()
    raise ValueError({MARKUP!r} + open("token").read())
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def page_of(place, browser):
    place.command("report", "--html", "out/run.html")
    browser.open(place / "out/run.html")
    assert browser.errors == []
    assert browser.driver.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.driver.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    return browser


@pytest.mark.torch
@pytest.mark.slow
def test_a_run_that_failed_twice_with_odd_text_and_secrets(here, browser):
    here.script(JOB)
    here.spawn("bash", "-ec", "git init -q; git add train.py; git -c user.name=a -c user.email=a@b commit -qm a").ends()
    with open(here / "train.py", "a") as file:
        file.write(f"\nwandb.login(key='{KEYS[0]}'); os.getenv('DB_PASSWORD', '{SECRETS[5]}')\n'''\n{KEYS[1]}\n'''")
        file.write(f"\nwandb_key = '{SECRETS[3]}'  # {MARKUP}\n")
    here.write("token", SECRETS[1])
    here.write("key", SECRETS[2])
    options = ("--name", "<i>x</i>", "--env", f"DB_PASSWORD={SECRETS[0]}", "--max-restarts", 1)
    options += ("--env", f"THING={SECRETS[4]}")
    here.launch("--preload", "torch,torch._dynamo", *options, "train.py", status=1)
    page = page_of(here, browser)
    assert [secret for secret in (*SECRETS, *KEYS, KEYS[1][:20]) if secret in (here / "out/run.html").read_text()] == []
    assert page.all("body img, body a, body i, body b") == []
    assert re.fullmatch(r"run \S+ \(<i>x</i>\) failed", page.texts("h1")[0])
    assert MARKUP in page.texts("h3")[0]  # the verdict comes first
    assert MARKUP in page.texts("#log")[0]
    assert page.texts(".added")[-1] == f"+wandb_key = '...'  # {MARKUP}"
    assert re.search(r"(?s)commit\s*[0-9a-f]{40}-dirty.*torch \d", page.texts("body")[0])
    assert sorted(page.texts("#timeline .ytick")) == ["attempt 1", "attempt 2"]
    assert {"imports", "training"} <= set(page.texts("#timeline .legendtext"))
    assert all(page.all(f"#{name} .scatterlayer .js-line") for name in ("rate", "memory"))
    assert any("in __getitem__" in text for text in page.texts("#workers .slicetext"))
    assert any("<b>bold</b>" in text for text in page.texts("#flames .slicetext"))


def a_week_on_512_ranks():
    chance, week, usage = random.Random(0), 7 * 86400, Usage()
    spans = [
        Span(part, n, n * week / 40 + a, n * week / 40 + b)
        for n in range(40)
        for part, a, b in (("imports", 0, 90), ("training", 90, week / 40))
    ]
    for now in range(30, week, 30):
        usage.add_a_point(now, int(now * (2 + now / week)), now)
        usage.points[-1].memory = (200 << 30) + (now % 15120 << 22)
    ranks = []
    for rank in range(512):
        late = 25 * (rank == 301)
        seconds = {
            "data": 5 + late + chance.random(),
            "compute": 55,
            "communication": 35 - late,
            "checkpoint": 3,
            "other": 2,
        }
        ranks.append(RankTime(rank, f"node{rank // 8}", seconds, 30 << 30, 0, 0))
    frames = lambda: ";".join(f"model.py:{chance.choice((1, 1, 1, 2))} in layer{depth}" for depth in range(39))  # noqa: E731
    stacks = {f"{chance.choice(('compute', 'compute', 'data'))};{frames()}": chance.random() * 1e5 for _ in range(1500)}
    return Series(series.VERSION, 1e9, spans, usage.points, ranks, stacks)


@pytest.mark.slow
def test_a_week_on_512_ranks(here, browser):
    here.launch(here.script(""))
    [stored] = here.path.rglob("series.json.gz")
    stored.write_bytes(series.encode(a_week_on_512_ranks()))
    assert stored.stat().st_size < 200_000
    page = page_of(here, browser)
    assert (here / "out/run.html").stat().st_size < 6 << 20
    assert page.driver.execute_script("return document.body.scrollHeight") < 3500
    assert page.texts("#rate .xtitle") == ["days since the start"]
    assert len(page.all("#split .point")) == 5 * 512
    standing_out = page.texts("table td:first-child")
    assert ("301" in standing_out, len(standing_out) <= 11) == (True, True)
    assert "301 " in here.command("report").out

    def data_box():
        return next(each for each in page.all("#flames .slice") if each.get_attribute("textContent") == "data")

    narrow = data_box().rect["width"]
    data_box().click()
    wait_until(lambda: data_box().rect["width"] > 2 * narrow, "the flame graph to zoom")


@pytest.mark.slow
def test_without_git_the_code_is_compared_with_the_previous_run(here, browser):
    here.launch(here.script("rate = 1"))
    first = json.loads(here.command("report", "--json").out)["run_id"]
    here.launch(here.script("rate = 2"))
    page = page_of(here, browser)
    assert (page.texts(".removed"), page.texts(".added")) == (["-rate = 1"], ["+rate = 2"])
    assert f"1 file differs from the script's previous run, {first}" in page.texts("dd")


def test_the_rate_of_slow_steps_is_even_and_falls_to_nothing_in_a_hang():
    points = [Point(at, min(at, 100) // 20, min(at, 100) // 20 * 20, 0) for at in range(2, 200, 2)]
    found = dict(zip((point.at for point in points), rates(points), strict=True))
    assert {rate for at, rate in found.items() if at <= 100} == {0.05}
    assert (found[120], found[198]) == (None, 0)
