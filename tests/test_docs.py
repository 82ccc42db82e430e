"""The manual names only what exists, and names all that is public."""

import re

import attrs
import pytest

from tests.support.processes import ROOT
from triolet.server.api.routes import ENDPOINTS
from triolet.server.cli.serve import serve

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
API_PAGES = "api.md", "responses.md", "retrieval.md"


def text_of(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_each_guarantee_names_a_test():
    rows = re.findall(r"(\S+\.py): (.*) \|", text_of("guarantees.md"))
    assert len(rows) > 10
    for path, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            assert f"def {name}(" in (ROOT / "tests" / path).read_text()


def test_every_flag_and_field_is_documented():
    flags = {parameter.opts[0] for parameter in serve.params} - {"model"}
    assert flags <= set(re.findall(r"`(--[-\w]+)`", text_of("serving.md")))
    words = set(re.findall(r"`/?([\w/]+)", "".join(map(text_of, API_PAGES))))
    for endpoint in ENDPOINTS.values():
        assert {*attrs.fields_dict(endpoint.body_type), *endpoint.refused} <= words
