"""The dashboard and its chat in Chromium, when things go wrong and on a small screen."""

import signal

import pytest
from playwright.sync_api import expect

from headway.server.keys import Keys
from tests.support.browser import UNREADABLE, chromium, watched_tab
from tests.support.servers import Answer, process_server, wait_until
from tests.support.vision import photograph, saved

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

PHONE, DESKTOP = {"width": 390, "height": 800}, {"width": 1360, "height": 900}


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def dashboard(browser, server, viewport=PHONE):
    origin = f"http://127.0.0.1:{server.port}/"
    return watched_tab(browser, origin, viewport=viewport, base_url=origin)


def load(page):
    page.goto("/")
    expect(page.locator(".limit")).to_have_count(4)


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def await_reply(page):
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()


def forgive(page, *words):
    """The browser itself logs each request that fails."""
    page.problems[:] = [each for each in page.problems if not any(w in str(each) for w in words)]


def test_a_frozen_server_is_not_shown_as_live_wherever_the_page_is_scrolled(
    browser, tiny, tmp_path
):
    with process_server(tiny, tmp_path / "log") as server, dashboard(browser, server) as page:
        load(page)
        page.locator("#refusals").scroll_into_view_if_needed()
        server.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#trouble")).to_contain_text("out of date")
        expect(page.locator("#trouble")).to_be_in_viewport(ratio=1)
        expect(page.locator("#charts")).to_have_css("opacity", "0.4")
        server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#trouble")).to_be_hidden()
        expect(page.locator("#charts")).to_have_css("opacity", "1")


def test_the_notice_of_a_dead_engine_stays_in_view_and_its_reply_is_marked(browser, serve):
    server = serve()
    server.will_say("A reply that never ends")
    server.gate.close()
    with dashboard(browser, server) as page:
        load(page)
        say(page, "Hello")
        wait_until(lambda: server.gate.plans)
        server.gate.step()
        expect(page.locator(".turn.assistant")).to_have_text("A")
        page.locator("#refusals").scroll_into_view_if_needed()
        server.gate.fault = RuntimeError()
        server.gate.open()
        expect(page.locator("#trouble")).to_contain_text("The engine died")
        expect(page.locator("#trouble")).to_be_in_viewport(ratio=1)
        expect(page.locator("#turns .problem")).to_contain_text("Cut off. The engine died")


@pytest.mark.parametrize("width", [390, 768, 1360])
def test_no_name_or_count_is_hidden_or_cut_at_any_width(browser, serve, width):
    name = "an-organisation/A-Model-With-A-Long-Name-8B-Instruct-2507"
    server = serve(name=name)
    users = ["alice.johnson@research.example.org-batch-evaluation", "W" * 256]
    with dashboard(browser, server, {"width": width, "height": 800}) as page:
        load(page)
        for user in users:
            server.complete(user=user, prompt=[5] * 1000, max_tokens=20)
        server.complete(prompt=[5] * 2000)
        expect(page.locator("#refusals bdi")).to_have_text("context_length_exceeded")
        expect(page.locator("#timeline .request:has(.decode) bdi")).to_have_text(users[::-1])
        words = page.locator("#model, main :is(bdi, .tokens, .state, .cause, .value):not(:empty)")
        assert "1,000 + 20" in words.all_text_contents()
        assert words.evaluate_all(UNREADABLE) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_keys_own_limit_is_on_the_timeline_and_marks_no_limit_of_the_server(
    browser, serve, tmp_path
):
    (tmp_path / "keys.yaml").write_text("keys: [{name: ann, key: KEY, max_concurrent: 1}]")
    server = serve(keys=Keys(file=tmp_path / "keys.yaml"))
    with dashboard(browser, server) as page:
        page.goto("/")
        page.fill("#key", "KEY")
        page.press("#key", "Enter")
        expect(page.locator(".limit")).to_have_count(4)
        server.gate.close()
        held = server.hold("KEY")
        say(page, "Hello")
        expect(page.locator("#turns .problem")).to_contain_text("API key may have 1")
        expect(page.locator("#refusals .share")).to_have_count(1)
        assert page.locator(".limit.binds").count() == 0
        expect(page.locator(".request.own .state")).to_have_text("refused")
        expect(page.locator(".request.own .cause")).to_have_text("max_concurrent")
        expect(page.locator("#message")).to_have_value("Hello")
        expect(page.locator(".turn")).to_have_count(0)
        server.gate.open()
        assert Answer(held).status == 200
        forgive(page, "429")


def test_the_chat_goes_on_when_the_context_is_full_and_says_what_it_left_out(browser, serve):
    server = serve(max_model_len=256)
    server.will_say("Yes.")
    with dashboard(browser, server) as page:
        load(page)
        sent = []
        page.on("request", lambda each: "chat/" in each.url and sent.append(each.post_data_json))
        for count, digit in enumerate("12345", 1):
            say(page, digit * 40)
            expect(page.locator(".turn.assistant")).to_have_text(["Yes."] * count)
            await_reply(page)
        assert [each["content"][0] for each in sent[-1]["messages"]] == list("3Y4Y5")
        expect(page.locator(".turn.user.forgotten")).to_have_text([d * 40 for d in "12"])
        expect(page.locator("#turns .note").first).to_contain_text("The context is full")

        # A message that could never fit is given back, and costs the conversation nothing.
        say(page, "x" * 300)
        expect(page.locator("#turns .problem")).to_contain_text("maximum context length")
        expect(page.locator("#message")).to_have_value("x" * 300)
        say(page, "6")
        expect(page.locator(".turn.assistant")).to_have_text(["Yes."] * 6)
        assert [each["content"][0] for each in sent[-1]["messages"]][-3:] == ["5", "Y", "6"]
        forgive(page, "400")


def test_a_double_click_sends_once_and_a_stopped_reply_is_marked(browser, serve):
    server = serve()
    server.will_say("A reply that never ends")
    server.gate.close()
    with dashboard(browser, server) as page:
        load(page)
        page.fill("#message", "Hello")
        page.dblclick("#send", delay=40)
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        expect(page.locator(".request.own .state")).to_have_text("prefill")
        server.gate.step()
        expect(page.locator(".turn")).to_have_text(["Hello", "A"])
        page.get_by_role("button", name="Stop").dblclick()
        expect(page.locator("#turns > :last-child")).to_have_text("Stopped.")
        wait_until(lambda: server.model.engine._cancels)
        server.gate.open()
        expect(page.locator(".request .state")).to_have_text(["cancelled"])


@pytest.mark.parametrize(
    ("context", "note"), [(1024, "limit of 512 tokens"), (128, "filled the model's context")]
)
def test_a_reply_that_a_limit_cut_says_which(browser, serve, context, note):
    server = serve(max_model_len=context)
    server.will_say("1" * 600)
    with dashboard(browser, server) as page:
        load(page)
        say(page, "Hello")
        expect(page.locator("#turns > :last-child")).to_contain_text(note)


def test_a_reply_is_followed_only_until_the_reader_scrolls_away(browser, serve):
    server = serve()
    server.will_say("1\n" * 200)
    server.gate.close()
    below = "log => log.scrollHeight - log.scrollTop - log.clientHeight"
    with dashboard(browser, server, DESKTOP) as page:
        log, reply = page.locator("#turns"), page.locator(".turn.assistant")

        def read_on(lines):
            shown = reply.text_content().count("1")
            for _ in range(2 * lines):
                server.gate.step()
            wait_until(lambda: reply.text_content() == "1\n" * (shown + lines))

        load(page)
        say(page, "Hello")
        wait_until(lambda: server.gate.plans)
        read_on(60)
        assert log.evaluate(below) < 2 < log.evaluate("log => log.scrollTop")
        log.hover()
        page.mouse.wheel(0, -5000)
        wait_until(lambda: log.evaluate("log => log.scrollTop") == 0)
        read_on(10)
        assert log.evaluate("log => log.scrollTop") == 0
        page.mouse.wheel(0, 5000)
        wait_until(lambda: log.evaluate(below) < 2)
        read_on(10)
        assert log.evaluate(below) < 2

        page.click("#forget")
        await_reply(page)
        expect(log).to_be_empty()
        expect(page.locator("#message")).to_have_value("")


def test_a_refresh_leaves_a_selected_name_selected(browser, serve):
    server = serve()
    with dashboard(browser, server, DESKTOP) as page:
        load(page)
        server.complete(user="somebody")
        page.locator(".request bdi").select_text()
        place = page.locator(".request .end").get_attribute("style")
        expect(page.locator(".request .end")).not_to_have_attribute("style", place)
        assert page.evaluate("getSelection().toString()") == "somebody"


@pytest.mark.parametrize("viewport", [PHONE, DESKTOP])
def test_each_of_several_models_can_be_shown(browser, application, viewport):
    with dashboard(browser, application, viewport) as page:
        load(page)
        expect(page.locator("#models .name")).to_have_text(["chat", "embedder", "reranker"])
        page.get_by_role("link", name="embedder").click()
        expect(page.locator("#model")).to_have_text("embedder")
        assert application.embed(["the keys"] * 99).status == 200
        expect(page.locator("#timeline .request").first).to_be_visible()
        expect(page.locator("#series")).not_to_contain_text("Between tokens")
        assert page.locator("#models td").evaluate_all(UNREADABLE) == []
        with page.expect_response("**/chat/completions") as answered:
            say(page, "hi")
        assert answered.value.ok


def test_an_image_can_be_attached_only_for_a_model_that_sees(browser, server, serve, seeing):
    with dashboard(browser, server) as page:
        load(page)
        expect(page.locator("#attach")).to_be_hidden()
    seer = serve(seeing("qwen3.5"))
    seer.will_say("A temple.")
    with dashboard(browser, seer) as page:
        load(page)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        chooser.value.set_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": saved(photograph())}
        )
        expect(page.locator("#attach")).to_have_text("1 attached")
        for count, text in enumerate(("What is it?", "Are you sure?"), 1):
            say(page, text)
            expect(page.locator(".turn.assistant")).to_have_text(["A temple."] * count)
            await_reply(page)
            assert len(seer.gate.plans[-1][0].request.images) == 1
        expect(page.locator(".turn.user img")).to_be_visible()
