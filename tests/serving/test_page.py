"""The chat page, in the Chromium that is on the PATH."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.samples import small_model
from tests.servers import reciting, serving

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script> **é**"
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert not errors


def saying(text, tokenizer, pause=0.0):
    return reciting(small_model("llama", len(tokenizer), max_positions=10**5), tokenizer, text, pause)


def send(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.keyboard.type(text)
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_a_conversation_by_keyboard_in_which_markup_stays_text(page, tokenizer):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    with serving(tiny=saying(MARKUP, tokenizer.for_chat())) as server:
        page.goto(server.url)
        send(page, "<b>Hi</b>")
        expect(page.locator(".answer[aria-busy=false] .text")).to_have_text(MARKUP)
        expect(page.locator(".note")).to_contain_text("tokens/s")
        assert page.title() == "lmexp chat" and page.locator("#log :is(img, script, b)").count() == 0

        for key in [*["Shift+Tab"] * 3, "Enter", "Tab", "Tab"]:  # to Settings, and into its first field
            page.keyboard.press(key)
        page.keyboard.type("Be brief.")
        page.get_by_label("Most tokens").fill("3")
        page.get_by_label("Message").focus()
        body = send(page, "More")
        assert [each["content"] for each in body["messages"]] == ["Be brief.", "<b>Hi</b>", MARKUP, "More"]
        expect(page.locator(".note").last).to_contain_text("cut off")

        page.get_by_label("Temperature").fill("-1")
        with page.expect_request("**/completions") as retried:
            page.get_by_role("button", name="Retry").press("Enter")
        assert retried.value.post_data_json["messages"] == body["messages"]
        expect(page.locator(".failed .note")).to_contain_text("temperature")
        expect(page.locator(".answer")).to_have_count(2)
        page.get_by_role("button", name="New chat").press("Enter")
        expect(page.locator(".answer")).to_have_count(0)
    assert all(url.startswith(server.url) for url in fetched)


def test_two_models_behind_a_key_answer_side_by_side_or_stacked_on_a_phone_until_stopped(page, tokenizer):
    models = {"tuned": saying(None, tokenizer.for_chat(), 0.01), "base": saying("It goes on.", tokenizer)}
    with serving("secret", 10**4, **models) as server:
        page.goto(server.url)
        expect(page.get_by_label("This server needs its key")).to_be_focused()
        page.keyboard.type("secret\n")
        send(page, "Hi")
        tuned, base = page.locator(".answer").all()
        expect(base).to_contain_text("It goes on.")
        expect(tuned.locator(".text")).to_contain_text(tokenizer.decode([70] * 60))
        assert tuned.bounding_box()["y"] == base.bounding_box()["y"]

        page.keyboard.press("Escape")
        expect(tuned).to_contain_text("stopped")
        server.wait_for_answers(0)
        page.set_viewport_size({"width": 340, "height": 640})
        assert tuned.bounding_box()["x"] == base.bounding_box()["x"]
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
