"""The chat page, in the Chromium that is on the PATH."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from lmexp.serving.server import listen
from tests.samples import small_model
from tests.servers import reciting, serving

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script> **é**"
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True},
}
on_both_screens = pytest.mark.parametrize("page", SCREENS, indirect=True)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser, request):
    screen = getattr(request, "param", "desktop")
    page, errors = browser.new_page(**SCREENS[screen]), []
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert not errors


@pytest.fixture
def one_port(monkeypatch):
    """Each later server of the test takes the first one's port, as after a restart."""
    port = 0

    def listen_again(host, _):
        nonlocal port
        listener = listen(host, port)
        port = listener.getsockname()[1]
        return listener

    monkeypatch.setattr("tests.servers.listen", listen_again)


def saying(text, tokenizer, pause=0.0, context=10**5):
    return reciting(small_model("llama", len(tokenizer), max_positions=context), tokenizer, text, pause)


def button(page, name):
    return page.get_by_role("button", name=name)


def ask(page, text):
    """Waits until the answers have ended, and gives the contents of the messages that were sent."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Enter")
    expect(button(page, "Send")).to_be_enabled()
    body = sent.value.post_data_json
    return body.get("prompt") or [message["content"] for message in body["messages"]]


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

        stored = page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
        assert "It goes on." in stored and "secret" not in stored


def test_a_model_without_a_template_gets_the_whole_conversation(page, tokenizer):
    with serving(base=saying(" and on.", tokenizer)) as server:
        page.goto(server.url)
        button(page, "Settings").click()
        page.get_by_label("System text").fill("A tale.")
        ask(page, "On")
        assert ask(page, "Then") == "A tale.\n\nOn and on.\n\nThen"


def test_a_question_that_ends_before_its_first_token_returns_to_the_box(page, tokenizer):
    with serving(tiny=saying("Yes.", tokenizer.for_chat())) as server:
        page.goto(server.url)
        held = []
        page.route("**/completions", lambda route: held.append(route))
        send(page, "One")
        page.keyboard.type("Two")
        page.keyboard.press("Escape")
        expect(page.get_by_label("Message")).to_have_value("One\n\nTwo")
        expect(page.locator(".question")).to_have_count(0)

        with page.expect_request("**/completions"):
            page.keyboard.press("Enter")
        page.reload()
        expect(page.get_by_label("Message")).to_have_value("One\n\nTwo")
        expect(page.locator(".question")).to_have_count(0)
        for route in held:
            route.abort()


def test_a_chat_outlives_a_server_that_goes_down_and_returns_with_another_model(page, tokenizer, one_port):
    with serving(old=saying("Old.", tokenizer.for_chat())) as server:
        page.goto(server.url)
        ask(page, "One")

    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator(".text")).to_have_text(["Old."])
    page.keyboard.type("Two\n")
    expect(page.get_by_label("Message")).to_have_value("Two")
    expect(page.locator(".question")).to_have_text(["One"])

    with serving(new=saying("New.", tokenizer.for_chat())):
        assert ask(page, "Two") == ["One", "Old.", "Two"]
        expect(page.get_by_role("heading")).to_have_text(["new", "old", "new"])
        expect(page.get_by_role("status")).to_contain_text("new to this chat")
        expect(page.get_by_role("alert")).to_be_empty()


def test_only_a_retry_that_succeeds_replaces_the_answer(page, tokenizer):
    texts = iter(["First.", "Second.", "Third."])
    with serving(tiny=saying(lambda _: next(texts), tokenizer.for_chat())) as server:
        page.goto(server.url)
        ask(page, "Hi")
        button(page, "Retry").click()
        expect(page.locator(".answer[aria-busy=false] .text")).to_have_text(["Second."])

        half = 'data: {"model": "tiny", "choices": [{"delta": {"content": "Ha"}}]}\n\n'
        page.route("**/completions", lambda route: route.fulfill(body=half), times=1)
        button(page, "Retry").click()
        expect(page.get_by_role("alert")).to_contain_text("broke off")
        expect(page.locator(".text")).to_have_text(["Second."])
        assert ask(page, "More") == ["Hi", "Second.", "More"]


def test_a_reload_keeps_the_chat_the_draft_the_settings_and_half_an_answer(page, tokenizer):
    with serving(None, 10**4, tiny=saying(None, tokenizer.for_chat(), 0.01)) as server:
        page.goto(server.url)
        send(page, "Hi")
        expect(page.locator(".text")).not_to_be_empty()
        page.keyboard.type("Draft")
        button(page, "Settings").click()
        page.get_by_label("System text").fill("Be brief.")
        page.get_by_label("Most tokens").fill("2")

        page.reload()
        expect(page.get_by_label("Message")).to_have_value("Draft")
        expect(page.get_by_label("Most tokens")).to_have_value("2")
        expect(page.locator(".answer[aria-busy=false] .text")).not_to_be_empty()
        half = page.locator(".text").text_content()
        assert ask(page, "More") == ["Be brief.", "Hi", half, "More"]
        expect(page.locator(".note").last).to_contain_text("token limit")


def test_a_setting_that_would_not_hold_and_a_chat_that_cannot_be_stored_are_pointed_out(page, tokenizer):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    with serving(tiny=saying("Yes.", tokenizer.for_chat())) as server:
        page.goto(server.url)
        ask(page, "Hi")
        expect(page.get_by_role("status")).to_contain_text("cannot store")

        button(page, "Settings").click()
        page.get_by_label("Most tokens").fill("5000")
        page.get_by_label("Message").fill("More")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Most tokens")).to_be_focused()
        expect(page.get_by_label("Message")).to_have_value("More")


@on_both_screens
def test_a_long_message_and_a_full_conversation_each_get_their_own_remedy_in_view(page, tokenizer):
    fitting, too_long = "~" * 120, "~\n" * 300
    with serving(tiny=saying("Yes.", tokenizer.for_chat(), context=200)) as server:
        page.goto(server.url)
        ask(page, fitting)
        for text, remedy in [(too_long, "too long for tiny. Shorten it"), (fitting, "Press New chat")]:
            ask(page, text)
            expect(page.get_by_role("alert")).to_contain_text(remedy)
            expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
            expect(page.get_by_label("Message")).to_have_value(text)
            expect(page.locator(".question")).to_have_count(1)

        button(page, "New chat").click()
        button(page, "Send").click()
        expect(page.locator(".question")).to_have_text([fitting])
        expect(page.locator(".text")).to_have_text(["Yes."])


@on_both_screens
def test_a_double_click_stops_nothing_and_a_long_name_can_be_read(page, tokenizer):
    name = "outputs/a_run_with_a_long_name_that_has_no_place_to_break/checkpoints/best"
    with serving(None, 10**4, **{name: saying(None, tokenizer.for_chat(), 0.01)}) as server:
        page.goto(server.url)
        page.get_by_label("Message").fill("Hi")
        for label in ("Send", "Retry"):
            with page.expect_request("**/completions"):
                button(page, label).dblclick()
            expect(page.locator(".answer[aria-busy=true] .text")).to_contain_text(tokenizer.decode([70] * 10))
            button(page, "Stop").dblclick()
            expect(page.locator(".note")).to_contain_text("stopped")

        expect(page.get_by_role("heading")).to_have_text([name, name])
        for heading in page.get_by_role("heading").all():
            expect(heading).to_be_in_viewport(ratio=1)
            assert heading.evaluate("element => element.scrollWidth <= element.clientWidth")


def test_reasoning_is_shown_apart_and_a_question_with_no_answer_stays_in_the_history(page, tokenizer):
    texts = iter([f"<think>{MARKUP}</think>Yes.", "<think>Hm.", "No."])
    with serving(tiny=saying(lambda _: next(texts), tokenizer.for_chat())) as server:
        page.goto(server.url)
        ask(page, "One")
        expect(page.locator(".text")).to_have_text("Yes.")
        expect(page.locator(".reasoning")).to_be_hidden()
        page.get_by_text("not sent back").press("Enter")
        expect(page.locator(".reasoning")).to_have_text(MARKUP)

        ask(page, "Two")
        expect(page.locator(".note").last).to_contain_text("no answer")
        assert ask(page, "Three") == ["One", "Yes.", "Two\n\nThree"]
        expect(page.locator(".reasoning").first).to_be_visible()
