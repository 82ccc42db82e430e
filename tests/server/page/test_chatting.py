"""Asking, stopping, failing and going on, in Chromium."""

import base64
import io
import re
import threading

from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import LAPTOP, PHONE, saying, serving
from tests.support.fake import babble, script
from tests.support.images import data_url, picture, saved
from tests.support.templates import OPENS_THINKING
from tests.support.tokenizer import byte_tokenizer

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> "
ALWAYS_SENT = {"model", "messages", "stream", "stream_options"}
GIVE_FILE = """(box, [type, data]) => {
  const files = new DataTransfer(), bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
  files.items.add(new File([bytes], "given.png", {type: "image/png"}));
  const Kind = type === "paste" ? ClipboardEvent : DragEvent;
  box.dispatchEvent(new Kind(type, {clipboardData: files, dataTransfer: files, bubbles: true}));
}"""
ANSWER_TAKES_A_SECOND = """() => {
  const real = fetch;
  let now = 0;
  performance.now = () => now += 0.001;
  window.fetch = (path, options) => {
    if (path.endsWith("completions")) now += 1000;
    return real(path, options);
  };
}"""


def test_a_phone_unlocks_after_a_wrong_key_and_no_key_is_kept(visit):
    with serving(saying("```\n" + "wide " * 40), api_key="sesame") as address:
        tab = visit(address, **PHONE)
        page, field = tab.page, tab.page.get_by_label("API key")
        field.press_sequentially("wrong\n")
        expect(page.locator("#why")).to_contain_text("refused")
        assert field.bounding_box()["width"] > 200
        field.press_sequentially("sesame\n")
        expect(page.locator("#unlock")).to_be_hidden()
        expect(tab.box).to_be_focused()
        tab.box.press_sequentially("a\nb")
        with tab.answered():
            tab.button("Send").tap()
        assert tab.last_sent() == ["a\nb"]
        for part in ("html", "#scroller"):
            assert page.locator(part).evaluate("part => part.scrollWidth") == 390
        tab.button("Conversations").tap()
        tab.titles.tap()
        expect(tab.titles).to_be_hidden()
        assert "sesame" not in str([tab.stored(), page.context.storage_state(), page.url])


def test_stop_and_escape_return_the_blocks_and_the_focus(visit):
    def model(prompt, generated, key):
        return (script(MARKUP) if len(generated) < len(MARKUP) else babble)(prompt, generated)

    engine = saying(model, step_seconds=0.01, max_model_len=16384)
    with serving(engine, metric_prefix="vllm:") as address:
        tab = visit(address, **LAPTOP)
        page = tab.page
        for turn, stop in enumerate(
            [tab.button("Stop").click, lambda: page.press("body", "Escape")]
        ):
            tab.send("Hello")
            expect(tab.replies.nth(turn)).to_contain_text(MARKUP)
            expect(page.locator("#decode")).to_have_text("1")
            expect(page.locator("#held")).not_to_have_text("0")
            expect(page.locator("#rate")).not_to_have_text("0")
            tab.box.blur()
            stop()
            expect(tab.box).to_be_focused()
            expect(page.locator(".ending").nth(turn)).to_contain_text("Stopped.")
            expect(page.locator("#held")).to_have_text("0")
            expect(page.locator("#ended-disconnected")).to_have_text(str(turn + 1))
        assert page.locator("#log img, #log b").count() == 0
        assert [each["role"] for each in tab.sent[-1]["messages"]] == ["user", "assistant", "user"]


def test_a_question_with_no_first_token_is_marked_unsent_and_can_be_retried(visit):
    may_step = threading.Event()
    with serving(saying("Hello.", before_step=lambda _: may_step.wait())) as address:
        try:
            tab = visit(address)
            with tab.page.expect_request("**/chat/completions"):
                tab.send("first")
            tab.box.press("Escape")
            expect(tab.page.locator(".unsent")).to_contain_text("first")
        finally:
            may_step.set()
        tab.reload()
        expect(tab.page.locator(".ending")).to_contain_text("Stopped. The message is unsent")
        with tab.answered():
            tab.button("Retry").click()
        expect(tab.page.locator(".unsent, .versions")).to_have_count(0)
        tab.ask("second")
        assert tab.last_sent() == ["first", "Hello.", "second"]


def test_a_server_that_dies_and_comes_back_under_another_name(visit):
    with serving(saying(babble, name="old", step_seconds=0.02)) as address:
        tab = visit(address, **LAPTOP)
        page = tab.page
        tab.send("one")
        expect(page.locator("#decode")).to_have_text("1")
        expect(tab.replies).not_to_be_empty()
    expect(page.locator("#figures")).to_have_css("opacity", "0.4")
    expect(page.locator("#decode")).to_have_text("-")
    expect(page.locator(".error")).to_be_visible()
    tab.send("two")
    expect(page.locator(".error").last).to_contain_text("does not answer. The message is unsent")
    with serving(saying("Back.", name="new"), port=address.port):
        expect(page.get_by_label("Model", exact=True)).to_have_value("new")
        expect(page.locator("#figures")).to_have_css("opacity", "1")
        expect(tab.notices).to_be_empty()
        tab.ask("three")
        assert (tab.sent[-1]["model"], tab.last_sent()[::2]) == ("new", ["one", "three"])


def test_a_full_context_leaves_out_the_oldest_turns_and_says_so(visit):
    with serving(saying(babble, max_model_len=256)) as address:
        tab = visit(address)
        tab.ask("one")
        expect(tab.page.locator(".ending")).to_contain_text("The context is full.")
        tab.ask("two")
        assert tab.last_sent() == ["two"]
        expect(tab.page.locator(".skipped")).to_contain_text("not shown the first turn")
        tab.ask("long " * 60)
        expect(tab.page.locator(".error")).to_contain_text("Shorten this message")
        tab.button("Settings").click()
        tab.page.get_by_label("System prompt").fill("S" * 140)
        tab.page.get_by_label("Length").fill("4")
        tab.button("Done").click()
        for text in "abcde":
            tab.ask(text)
            assert (tab.last_sent()[0], tab.last_sent()[-1]) == ("S" * 140, text)
        expect(tab.page.locator(".error")).to_have_count(1)
        # Only as many turns are left out as need to be.
        assert [len(body["messages"]) for body in tab.sent[3:]] == [2, 4, 6, 8, 8]


def test_settings_models_retry_edit_and_continue(visit):
    with serving(saying("Hello."), saying("Other.", name="other")) as address:
        tab = visit(address)
        page = tab.page
        tab.ask("one")
        assert set(tab.sent[-1]) == ALWAYS_SENT
        tab.button("Settings").click()
        for label, value in {"System prompt": "Be brief", "Temp": "0", "Length": "-3"}.items():
            page.get_by_label(label).fill(value)
        tab.button("Done").click()
        page.get_by_label("Length").fill("3")  # the dialog stayed open
        tab.button("Done").click()
        page.get_by_label("Model", exact=True).select_option("other")
        tab.reload()
        with tab.answered():
            tab.button("Retry").click()
        assert tab.last_sent() == ["Be brief", "one"]
        extra = {name: value for name, value in tab.sent[-1].items() if name not in ALWAYS_SENT}
        assert extra == {"temperature": 0, "max_tokens": 3}
        expect(tab.replies).to_have_text(["Oth"])
        with tab.answered():
            tab.button("Continue").click()
        assert tab.last_sent()[-1] == "Oth"
        assert tab.sent[-1]["continue_final_message"]
        expect(tab.replies).to_have_text(["OthOth"])
        tab.button("Settings").click()
        tab.button("Use the defaults").click()
        tab.button("Done").click()
        tab.button("Edit").click()
        with tab.answered():
            page.keyboard.type(" more\n")
        assert (set(tab.sent[-1]), tab.last_sent()) == (ALWAYS_SENT, ["one more"])
        for reply in ("OthOth", "Oth", "Hello."):
            tab.button("Previous version").click()
            expect(tab.replies).to_have_text([reply])


def test_code_goes_as_typed_and_is_copied_with_or_without_a_clipboard(visit):
    typed, code = "    if x:\n\t\ty  = 1\n", "  def f():\n      return '<b>'"
    with serving(
        saying(f"Why.</think>```py\n{code}\n```", tokenizer=byte_tokenizer(OPENS_THINKING))
    ) as address:
        tab = visit(address, permissions=["clipboard-read", "clipboard-write"])
        page = tab.page
        expect(tab.box).to_have_css("unicode-bidi", "plaintext")
        assert page.locator("textarea[dir=auto]").count() == 0  # slow with a long text
        tab.box.fill("に")
        tab.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
        tab.ask(typed)
        assert [body["messages"] for body in tab.sent] == [[{"role": "user", "content": typed}]]
        assert tab.questions.inner_text() == typed
        expect(page.get_by_text("Why.")).to_be_hidden()
        page.locator("#log summary").click()
        expect(page.get_by_text("Why.")).to_be_visible()
        page.evaluate("void (window.real = navigator.clipboard)")
        for _ in ("with", "without"):
            page.evaluate("real.writeText('')")
            page.locator(".code button").evaluate("button => button.classList.remove('done')")
            page.locator(".code button").click()
            expect(page.locator(".code .done")).to_be_visible()
            assert page.evaluate("real.readText()") == code
            page.evaluate("delete Navigator.prototype.clipboard")
        tab.ask("again")
        figures = r"\d+ tokens [\d.]+ tokens/s first in [\d.]+ s prompt \d+, [1-9]\d cached"
        expect(page.locator(".figures").last).to_have_text(re.compile(figures))


def test_a_browser_with_no_connection_left_does_not_blame_the_server(visit):
    def endless(prompt, generated, key=0):
        return ord("a")

    sizes = {"max_model_len": 16384, "kv_cache_tokens": 131072, "step_seconds": 0.05}
    with serving(saying(endless, **sizes)) as address:
        tab = visit(address)
        for _ in range(6):
            tab.button("New chat").click()
            tab.send("Go on")
            expect(tab.replies).to_contain_text("a")
        expect(tab.notices).to_contain_text("six of the browser's connections")
        tab.button("Stop").click()
        expect(tab.notices).to_be_empty()


def test_no_file_is_left_out_in_silence(visit, hello):
    tab = visit(hello)
    files = [{"name": f"{n}.png", "mimeType": "image/png", "buffer": b"broken"} for n in range(5)]
    tab.page.locator("#files").set_input_files(files)
    expect(tab.notices).to_contain_text("Nor were 2 more.")
    assert re.findall(r"(\d)\.png was not attached", tab.notices.inner_text()) == ["0", "1", "2"]


def test_images_and_text_files_are_pasted_dropped_and_attached(visit, hello):
    tab, small = visit(hello), saved(picture(0))
    large = saved(Image.new("RGB", (4096, 1024), "red"))
    for kind, data in (("paste", small), ("drop", large), ("paste", b"broken")):
        tab.box.evaluate(GIVE_FILE, [kind, base64.b64encode(data).decode()])
    expect(tab.notices).to_contain_text("given.png was not attached")
    file = {"name": "a.md", "mimeType": "text/markdown", "buffer": b"```\nx\n```"}
    tab.page.locator("#files").set_input_files(file)
    expect(tab.box).to_have_value("a.md\n````\n```\nx\n```\n````\n")
    tab.reload()
    expect(tab.page.locator("#attached img")).to_have_count(2)
    tab.ask("What?")
    *images, text = tab.last_sent()[0]
    first, second = (part["image_url"]["url"] for part in images)
    assert (first, text["text"]) == (data_url(small), "What?")
    assert Image.open(io.BytesIO(base64.b64decode(second.partition(",")[2]))).size == (2048, 512)
    expect(tab.page.locator(".error")).to_contain_text("reads no images")
    tab.button("Edit").click()
    for _ in images:
        tab.button("Remove image 1").click()
    with tab.answered():
        tab.button("Send again").click()
    expect(tab.replies).to_have_text(["Hello."])
    tab.page.locator("#files").set_input_files(file | {"buffer": b"x\r\ny\r"})
    expect(tab.box).to_have_value("a.md\n```\nx\ny\n```\n")
    with tab.answered():
        tab.box.press("Enter")
    tab.reload()
    expect(tab.box).to_be_empty()


def test_the_chooser_lists_what_can_chat_and_a_burst_has_no_absurd_speed(visit, hello):
    def add_models(route):
        (card,) = route.fetch().json()["data"]
        others = [{"id": "embedder", "tasks": ["embed"]}, {}, {"id": "tuned", "parent": "fake"}]
        route.fulfill(json={"data": [card | other for other in others]})

    tab = visit(hello, before=lambda page: page.route("**/v1/models", add_models))
    expect(tab.page.locator("#model option")).to_have_text(["fake", "tuned (adapter of fake)"])
    tab.page.evaluate(ANSWER_TAKES_A_SECOND)
    tab.ask("Hi")
    expect(tab.page.locator(".figures")).to_contain_text("7 tokens 7.0 tokens/s first in 1.00 s")


def test_the_page_works_under_a_proxys_prefix_and_its_files_are_guarded(visit, hello):
    def forward(route):
        response = route.fetch(url=route.request.url.replace("/llm/", "/"))
        headers.append(response.headers)
        route.fulfill(response=response)

    headers = []
    tab = visit(hello, path="/llm/", before=lambda page: page.route("**/llm/**", forward))
    tab.ask("Hi")
    expect(tab.replies).to_have_text(["Hello."])
    tab.page.unroute_all(behavior="ignoreErrors")
    scripts = [each for each in headers if each["content-type"].startswith("text/javascript")]
    assert {each["x-content-type-options"] for each in scripts} == {"nosniff"}
    refusal = "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }"
    assert tab.page.evaluate(refusal) == "TypeError"
