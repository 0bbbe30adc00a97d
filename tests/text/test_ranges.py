"""Host ranges, in both directions."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.text import ranges


@given(st.lists(st.from_regex(r"(node|r[12]n)[0-9]{0,3}(-ib)?", fullmatch=True), unique=True))
def test_folding_loses_no_name(names):
    assert sorted(ranges.expand(ranges.fold(names, most=1000))) == sorted(names)


def test_folding_reads_well():
    assert (
        ranges.fold([*(f"node{n}" for n in range(1, 32)), "gpu09", "gpu10", "login"]) == "node[1-31],gpu[09-10],login"
    )
