"""The manual: its links, its generated tables, and its examples, which are run."""

import re
import shutil
import subprocess
import sys

import pytest
from harness import EXAMPLES, ROOT
from manual import FOR_DEVELOPERS, GUIDES, PAGES, examples_in, run_examples, runnable_in


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_it_names_only_files_and_headings_that_exist(name):
    page, text = PAGES[name], PAGES[name].read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    named = re.findall(r"`((?!tests|examples|src)\w+/[\w/]+\.py)`", text)
    assert [path for path in named if not (ROOT / "launcher" / path).exists()] == []


def test_the_tables_of_options_and_kinds_are_current():
    checked = subprocess.run([sys.executable, ROOT / "scripts/reference", "--check"], capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")


def test_each_guide_opens_with_an_example_and_no_other_page_has_one_that_goes_unrun():
    assert [name for name in GUIDES if "```" not in "".join(PAGES[name].read_text().splitlines()[:10])] == []
    assert [name for name in PAGES.keys() - FOR_DEVELOPERS - set(GUIDES) if examples_in(PAGES[name].read_text())] == []


@pytest.mark.torch
@pytest.mark.parametrize("name", [name for name in GUIDES if runnable_in(PAGES[name].read_text())])
def test_its_examples_work(hosts, name):
    run_examples(hosts, runnable_in(PAGES[name].read_text()))


def test_the_first_verdict_is_as_the_readme_shows_it(here):
    shown = re.search(r"^launch: rank 1 .*?python-exception$", PAGES["README.md"].read_text(), re.M | re.S)[0]
    shutil.copytree(EXAMPLES, here / "examples")
    said = here.launch("--nproc-per-node", 4, "examples/hello.py", "--bug", status=1).err
    assert shown in re.sub(r"  facts .*\n", "", re.sub(r"on \S+ raised", "on node1 raised", said))
