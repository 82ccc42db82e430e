"""Conversations in the browser's storage. Never edit recorded/: users have files like it."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import saying, serving
from tests.support.fake import babble
from tests.support.images import saved

RECORDED = Path(__file__).parent / "recorded" / "version-1.json"
DENY_STORAGE = """for (const name of ["indexedDB", "localStorage"]) {
  Object.defineProperty(window, name, {get() { throw new DOMException("", "SecurityError") }});
}"""

HOLD_TIMERS = """() => {
  const real = setTimeout, held = [];
  window.setTimeout = (work) => held.push(work);
  window.releaseTimers = () => {
    window.setTimeout = real;
    held.forEach((work) => work());
  };
}"""


def exported(tab, label="Export all"):
    with tab.page.expect_download() as download:
        tab.button(label).click()
    return json.loads(download.value.path().read_text())["chats"]


def test_a_reload_new_chat_and_delete_lose_nothing(visit, hello):
    tab = visit(hello)
    tab.ask("one")
    tab.box.fill("  a draft")
    tab.reload()
    expect(tab.replies).to_have_text(["Hello."])
    expect(tab.box).to_have_value("  a draft")
    tab.button("New chat").click()
    expect(tab.box).to_be_empty()
    tab.box.fill("only a draft")
    expect(tab.titles).to_have_text(["only a draft", "one"])
    tab.titles.last.click()
    expect(tab.box).to_have_value("  a draft")
    tab.titles.last.hover()
    tab.button("Rename one").click()
    tab.page.keyboard.type("first\n")
    tab.button("Delete first").click()
    expect(tab.questions).to_have_count(0)
    tab.button("Undo").click()
    expect(tab.questions).to_have_text(["one"])
    tab.page.get_by_label("Search").fill("hello")
    expect(tab.titles).to_have_text(["first"])
    tab.titles.hover()
    tab.button("Delete first").click()
    tab.reload()
    tab.page.get_by_text("Deleted (1)").click()
    expect(tab.button("Restore first")).to_be_visible()
    tab.page.on("dialog", lambda dialog: dialog.accept())
    tab.button("Erase these for good").click()
    expect(tab.page.get_by_text("Deleted (1)")).to_be_hidden()
    assert [record["messages"] for record in tab.stored()] == [[]]


@pytest.mark.parametrize("source", ["storage", "file"])
def test_version_1_opens_whole(visit, hello, source):
    tab, (chat,) = visit(hello), json.loads(RECORDED.read_text())["chats"]
    if source == "storage":
        tab.stored(chat)
        tab.page.evaluate("id => localStorage[`triolet.1.draft.${id}`] = 'draft'", chat["id"])
        tab.reload()
    else:
        for outcome in ("1 imported", "1 already here"):
            tab.page.locator("#import-file").set_input_files(RECORDED)
            expect(tab.notices).to_contain_text(outcome)
    tab.titles.click()
    expect(tab.questions).to_have_text(["Blåbær?", "Edited", "Look"])
    expect(tab.box).to_have_value("draft" if source == "storage" else "")
    expect(tab.page.locator(".reasoning")).to_have_text(["Hm.", "Hm."])
    expect(tab.page.locator(".unsent img, #attached img")).to_have_count(2)
    expect(tab.page.locator(".figures").first).to_contain_text("tokens/s")
    assert [each | {"revision": 0} for each in exported(tab)] == [chat | {"revision": 0}]
    tab.button("Remove image 1").click()
    tab.ask("More")
    assert tab.last_sent() == ["Be brief", "Blåbær?", "**Yes**", "Edited", "**Yes**", "More"]
    assert tab.sent[-1]["temperature"] == 0.5
    tab.button("Previous version").click()
    expect(tab.questions).to_have_text(["Blåbær?", "Original"])


def test_an_import_does_not_draw_the_list_for_each_conversation(visit, hello):
    tab, export = visit(hello), json.loads(RECORDED.read_text())
    export["chats"] = [export["chats"][0] | {"id": f"c{index}"} for index in range(50)]
    file = {"name": "a.json", "mimeType": "application/json", "buffer": json.dumps(export).encode()}
    tab.page.evaluate(HOLD_TIMERS)
    tab.page.locator("#import-file").set_input_files(file)
    expect(tab.notices).to_contain_text("50 imported")
    assert tab.titles.count() == 0
    tab.page.evaluate("releaseTimers()")
    expect(tab.titles).to_have_count(50)


def test_what_is_newer_or_damaged_is_never_overwritten(visit, hello):
    tab = visit(hello)
    tab.ask("one")
    (chat,) = tab.stored()
    question, reply = chat["messages"]
    looped = [question | {"parent": 1}, reply]
    foreign = [
        chat | {"version": 2},
        chat | {"id": "loop", "messages": looped},
        chat | {"id": "leaf", "leaf": 9},
        chat | {"id": "end", "messages": [question, reply | {"end": "constructor"}]},
        chat | {"id": "unanswered", "messages": [question, reply, question]},
        {"id": "bare"},
    ]
    tab.stored(*foreign)
    tab.ask("two")
    expect(tab.notices).to_contain_text("goes on as a copy")
    tab.reload()
    expect(tab.questions).to_have_text(["one", "two"])
    expect(tab.page.get_by_text("Cannot open: damaged")).to_have_count(5)
    tab.page.evaluate("id => location.hash = id", chat["id"])
    expect(tab.notices).to_contain_text("saved by a newer release")
    tab.ask("three")
    for records in (tab.stored(), exported(tab)):
        assert len(records) == 8
        assert all(record in records for record in foreign)


def test_a_second_tab_follows_and_a_reply_goes_on_behind_another_chat(visit):
    with serving(saying(babble, step_seconds=0.02, max_model_len=16384)) as address:
        tab = visit(address)
        tab.send("one")
        other = visit(address, beside=tab)
        expect(other.replies).not_to_be_empty()  # so a reply is saved while it comes
        expect(other.page.locator(".ending")).to_contain_text("Unfinished.")
        other.send("two")
        expect(tab.page.locator("#list a", has_text="one (copy)")).to_be_visible()
        tab.button("New chat").click()
        expect(tab.page.locator("#decode")).to_have_text("2")
        assert sorted(len(record["messages"]) for record in tab.stored()) == [2, 4]


def test_a_full_quota_is_told_and_the_chat_is_saved_once_there_is_room(visit, hello):
    def set_quota(page):
        browser = page.context.new_cdp_session(page)
        browser.send("Storage.overrideQuotaForOrigin", {"origin": hello.url, "quotaSize": 200_000})

    tab = visit(hello, before=set_quota)
    tab.ask("one")
    noise = Image.frombytes("RGB", (400, 400), random.Random(0).randbytes(480_000))
    file = {"name": "a.png", "mimeType": "image/png", "buffer": saved(noise)}
    tab.page.locator("#files").set_input_files(file)
    expect(tab.notices).to_contain_text("Not saved: the browser's storage is full")
    assert [record["attached"] for record in tab.stored()] == [[]]
    assert [len(chat["attached"]) for chat in exported(tab, "Export")] == [1]
    tab.button("Remove image 1").click()
    tab.ask("two")
    expect(tab.notices).to_be_empty()
    assert [len(record["messages"]) for record in tab.stored()] == [4]


def test_with_no_storage_the_page_chats_switches_and_exports(visit, hello):
    tab = visit(hello, before=lambda page: page.add_init_script(DENY_STORAGE))
    tab.ask("one")
    expect(tab.notices).to_contain_text("storage is unavailable")
    tab.button("New chat").click()
    tab.titles.click()
    expect(tab.replies).to_have_text(["Hello."])
    assert [chat["title"] for chat in exported(tab, "Export")] == ["one"]
