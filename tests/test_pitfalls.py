import re

from support import ROOT


def test_the_manual_names_an_existing_test_for_each_of_the_26_pitfalls():
    rows = re.findall(r"^\| (\d+) \|.*\|(.*)\|$", (ROOT / "docs/pitfalls.md").read_text(), re.MULTILINE)
    assert [int(number) for number, _ in rows] == list(range(1, 27))
    for number, cell in rows:
        tests = re.findall(r"`(\S+) (\w+)`", cell)
        assert tests, number
        for file, name in tests:
            assert f"\ndef test_{name}" in (ROOT / "tests" / file).read_text(), (number, file, name)
