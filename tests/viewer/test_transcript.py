import base64
import json
import re

import numpy as np
from playwright.sync_api import expect

import rollstore as rs
from tests.support import picture

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
# The block at the top of the transcript, and how far it is scrolled out.
TOP = """box => {
    const top = box.getBoundingClientRect().top;
    const first = [...box.querySelectorAll('.piece, .is-turn')].find(each => each.getBoundingClientRect().bottom > top);
    return [first.textContent.slice(0, 40), Math.round(top - first.getBoundingClientRect().top)];
}"""


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def data_url(width):
    return "data:image/png;base64," + base64.b64encode(picture(size=(width, 8))).decode()


def lines(page):
    """Each block's kind and its texts."""
    expect(page.locator(".transcript .block").first).to_be_visible()
    script = "all => all.map(b => [b.classList[1].slice(3), ...[...b.children].map(c => c.textContent)].join('|'))"
    return page.locator(".transcript .block").evaluate_all(script)


def search(page, words):
    page.fill("#where", words)
    page.press("#where", "Enter")


def test_calls_have_their_arguments_and_results_in_every_form(store, viewer, page):
    calls = [call("a", "python", '{"code": "x = 1\\nprint(x)", "on": {"cpus": [0, 1]}}'), call("b", "ls", "{broken")]
    first = [said("user", "Go"), said("assistant", None, reasoning_content="Plan", tool_calls=calls)]
    results = [said("tool", "a.txt", tool_call_id="b"), said("tool", "1", tool_call_id="a")]
    use = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
    parts = [{"type": "thinking", "thinking": "Hm"}, use, {"type": "text", "text": "Wait"}]
    answer = [{"type": "tool_result", "tool_use_id": "c", "content": "no", "is_error": True}]
    tagged = '<think>So</think>Now <tool_call>{"name": "f", "arguments": {"x": ""}}</tool_call> and then'
    last = [said("assistant", tagged), said("user", "<tool_response>7</tool_response>")]
    last += [said("assistant", "", tool_calls=[call("d", "end", "{}")]), said("tool", "stray", tool_call_id="z")]
    with store.writer() as writer:
        episode = writer.begin()
        episode.step({"step_messages": first, "reward": 0.1, "restart": False})
        episode.step(
            {
                "step_messages": [*results, said("assistant", parts), said("user", answer)],
                "reward": None,
                "restart": False,
            }
        )
        episode.step({"step_messages": last, "reward": -2.0, "restart": True})
        episode.end()
    page.goto(f"{viewer.url}/#0")
    assert lines(page) == [
        *["turn|user|turn 0", "text|Go", "turn|assistant|turn 1", "reasoning|reasoning|Plan"],
        *["call|call|python", "argument|code|x = 1\nprint(x)", "argument|on.cpus|[0, 1]"],
        *["answer|result, turn 3", "result|1"],
        *["call|call|ls", "argument|as written|{broken", "answer|result, turn 2", "result|a.txt"],
        "step|end of step 0, reward 0.1",
        *["turn|assistant|turn 4", "reasoning|reasoning|Hm", "call|call|read"],
        *["answer|result, turn 5", "result|no", "detail|is_error|true", "text|Wait", "step|end of step 1"],
        "restart|At step 2 the context begins anew, without the turns above.",
        *["turn|assistant|turn 6", "reasoning|reasoning|So", "text|Now ", "call|call|f", 'argument|x|""'],
        *["answer|result, turn 7", "result|7", "text| and then"],
        *["turn|assistant|turn 8", "call|call|end", "note|no result"],
        *["turn|tool|turn 9", "answer|result without a call", "result|stray", "step|end of step 2, reward -2"],
    ]
    widths = [page.locator(each).bounding_box()["width"] for each in (".transcript", ".episode:not(.beside)")]
    assert widths[0] > widths[1] - 60
    store.trim({0: (None, 1)})
    expect(page.locator(".is-step")).to_have_text(["end of step 0, reward 0.1"])
    expect(page.locator(".is-note")).to_have_text(["no result"] * 2)


def test_pictures_are_in_their_places_and_no_address_is_followed(store, viewer, page):
    def image(url):
        return {"type": "image_url", "image_url": {"url": url}}

    bare = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data_url(13)[22:]}}
    link = f"{viewer.url}/named.png"
    asked = [image(data_url(11)), {"type": "text", "text": "and"}, image(link), bare, {"type": "image"}]
    looking = said("assistant", None, tool_calls=[call("a", "look", "{}")])
    turns = [[said("user", asked), looking], [said("tool", [image(data_url(12))], tool_call_id="a")]]
    turns[1].append(said("assistant", "Done"))
    with store.writer({"images": rs.Field(axis="image")}) as writer:
        own = [picture(size=(width, 8)) for width in (14, 15)]
        writer.add({"step_messages": turns, "screenshot": np.zeros((2, 9, 16, 3), np.uint8), "images": own})
        broken = "data:image/png;base64," + "A" * 40
        writer.add({}, messages=json.dumps([said("user", f"old {data_url(17)} <image {'0' * 24}> {broken}")]))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{viewer.url}/#0")
    assert lines(page) == [
        *["picture|images 1|", "turn|user|turn 0", "picture|", "text|and"],
        *[f"argument|a picture that is not loaded|{link}", "picture|", "picture|images|", "picture|screenshot 0|"],
        *["turn|assistant|turn 1", "call|call|look", "answer|result, turn 2", "picture|", "step|end of step 0"],
        *["picture|screenshot 1|", "turn|assistant|turn 3", "text|Done", "step|end of step 1"],
    ]
    for shown, width in zip(page.locator(".transcript img").all(), [15, 11, 13, 14, 16, 12, 16], strict=True):
        shown.scroll_into_view_if_needed()
        expect(shown).to_have_js_property("naturalWidth", width)
    assert link not in requests
    page.goto(f"{viewer.url}/#1")
    expect(page.locator(".transcript img").first).to_have_js_property("naturalWidth", 17)
    expect(page.locator(".transcript")).to_contain_text(f"<image {'0' * 24}> This picture cannot be read.")


def test_a_long_transcript_has_its_own_keys_hides_nothing_and_keeps_its_place(store, viewer, page):
    output = "".join(f"line {number}\n" for number in range(200_000)) + "last"
    talk = [said("user", f"message {number}") for number in range(5000)]
    talk[2500:2500] = [said("assistant", None, tool_calls=[call("a", "cat", "{}")]), said("tool", output)]
    with store.writer() as writer:
        writer.add({}, messages=talk)
        writer.add({}, messages=talk[2500:2502])
    page.goto(f"{viewer.url}/#0")
    box = page.locator(".transcript")
    box.click()
    expect(box.locator(".more").last).to_have_text("Show more: 9,904 later parts")
    page.keyboard.press("ArrowDown")
    page.keyboard.press(" ")
    page.wait_for_function("() => document.querySelector('.transcript').scrollTop > 300")
    page.keyboard.press("End")
    expect(box.get_by_text("message 4999")).to_be_in_viewport()
    assert page.url.endswith("#0") and box.locator(".block").count() < 500
    box.evaluate("box => { box.scrollTop = 0 }")
    expect(box.get_by_text("message 4900", exact=True)).to_be_attached()
    before = box.evaluate(TOP)
    expect(page).to_have_url(re.compile("place=0_9[89]"))
    page.wait_for_timeout(500)
    page.reload()
    expect(box.get_by_text(before[0], exact=True).first).to_be_attached()
    page.wait_for_function(
        f"want => String(({TOP})(document.querySelector('.transcript'))) == want", arg=f"{before[0]},{before[1]}"
    )
    box.press("Home")
    expect(box.get_by_text("message 0", exact=True)).to_be_in_viewport()

    page.goto(f"{viewer.url}/#1")
    expect(box.locator(".gap span")).to_have_text(f"{len(output) - output.index('line 30'):,} more characters")
    box.get_by_text("Show more", exact=True).click()
    expect(box.locator(".is-result .piece")).to_have_count(2)
    box.get_by_text("Show the end").click()
    expect(box.locator(".is-result .piece")).to_have_count(3)
    *start, end = box.locator(".is-result .piece").all_text_contents()
    hidden = int(box.locator(".gap span").text_content().split()[0].replace(",", ""))
    assert output == "".join(start) + output[len("".join(start)) :][:hidden] + end
    assert viewer.client.get(box.locator(".gap a").get_attribute("href")).text == output
    box.evaluate("box => { box.scrollTop = box.scrollHeight - 2000 }")
    expect(page).to_have_url(re.compile(r"place=1_3_\d\d_"))
    before = box.evaluate(TOP)
    page.reload()
    expect(box.locator(".is-result .piece")).to_have_count(2)
    after = box.evaluate(TOP)
    assert after[0] == before[0] and abs(after[1] - before[1]) <= 2


def test_matches_are_those_of_the_search_wherever_they_lie(store, viewer, page):
    talk = [said("user", "😀 Two CAFÉS, a cafeteria, and “running”. Tests\n  skipped; tests are skipped.")]
    talk += [said("user", f"filler {number}") for number in range(300)]
    talk += [said("assistant", None, tool_calls=[call("a", "run", '{"where": "cafe"}')])]
    talk += [said("tool", "noise\n" * 50_000 + "it runs\n" + "noise\n" * 50_000)]
    with store.writer() as writer:
        writer.add({}, messages=talk)
    page.goto(f"{viewer.url}/#0")
    search(page, 'cafe run "tests skipped"')
    count, current = page.locator(".matches output"), page.locator("mark.current")
    for number, text in enumerate(["CAFÉS", "running", "Tests skipped", "run", "cafe", "runs"], 1):
        expect(count).to_have_text(f"{number} of 6 matches")
        expect(current).to_have_text(text)
        expect(current).to_be_in_viewport()
        page.get_by_label("Next match").click()
    expect(count).to_have_text("1 of 6 matches")
    page.keyboard.press("p")
    expect(current).to_have_text("runs")
    expect(page.locator(".gap")).to_have_count(2)
    expect(page).to_have_url(re.compile(r"place=0_\d+_[1-9]"))
    page.reload()
    expect(count).to_have_text("6 of 6 matches")
    expect(current).to_be_in_viewport()
    search(page, "id = 0")
    expect(count).to_be_hidden()
    expect(page.locator(".transcript mark")).to_have_count(0)
    expect(page).not_to_have_url(re.compile("match="))


def test_stored_text_is_never_markup(store, viewer, page):
    calls = [call(MARKUP, MARKUP, {MARKUP: MARKUP}), call("b", "f", MARKUP)]
    reply = said("assistant", [{"type": MARKUP}, {"type": "image", "url": MARKUP}], tool_calls=calls, reasoning=MARKUP)
    talk = [said(MARKUP, MARKUP), reply | {MARKUP: MARKUP}, said("tool", MARKUP, tool_call_id=MARKUP)]
    with store.writer({"<b>seen</b>": rs.Field(axis="image")}) as writer:
        for _ in range(2):
            writer.add({"<b>seen</b>": [picture()]}, messages=[*talk, said("assistant", MARKUP)], group_id=MARKUP)
    page.goto(f"{viewer.url}/?prompt=1&beside=1&where=bold#0")
    main = page.locator(".episode:not(.beside)")
    expect(main.locator(".matches output")).to_have_text("1 of 10 matches")
    expect(main.locator(".shared .role")).to_have_text(MARKUP)
    expect(main.locator(".summary h3")).to_have_text(f"Group {MARKUP}")
    expect(main.locator(".reply")).to_have_text([MARKUP] * 2)
    assert main.locator('[data-pane="transcript"] .transcript').text_content().count(MARKUP) == 13
    expect(main.locator(".is-picture .label")).to_have_text("<b>seen</b> 0")
    assert page.locator("img[src=x], b:text-is('bold'), b:text-is('seen')").count() == 0 and page.title() != "run"


def test_token_ids_and_plain_strings_are_shown(store, viewer, page):
    with store.writer({"prompt_ids": rs.Field(ragged=True), "completion_ids": rs.Field(ragged=True)}) as writer:
        writer.add({"prompt_ids": [[1, 2], [4]], "completion_ids": [[3], [5, 6]], "reward": [0.0, 1.0]})
        writer.add({"tokens": [7, 8, 9]})
        writer.add({}, messages="<|im_start|>user\nHi<|im_end|><|im_start|>assistant\nHm</think>Ho<|im_end|>")
        writer.add({}, prompt="Why?", completion="Because.")
    note = "note|This rollout has token ids, and no text."
    by_turns = ["tokens|prompt_ids: 2 tokens|1 2", "tokens|completion_ids: 1 token|3", "step|end of step 0, reward 0"]
    by_turns += ["tokens|prompt_ids: 1 token|4", "tokens|completion_ids: 2 tokens|5 6", "step|end of step 1, reward 1"]
    for id, expected in enumerate(
        [
            [note, *by_turns],
            [note, "tokens|tokens: 3 tokens|7 8 9"],
            ["turn|user|turn 0", "text|Hi", "turn|assistant|turn 1", "reasoning|reasoning|Hm", "text|Ho"],
            ["turn|user|turn 0", "text|Why?", "turn|assistant|turn 1", "text|Because."],
        ]
    ):
        page.goto(f"{viewer.url}/?fresh={id}#{id}")
        assert lines(page) == expected
