"""Both pages, driven in Chromium: pytest -m browser"""

import json
import os
import re
import shutil
import sys

import label
import pytest
import view
from helpers import PROMPTS, ROOT, flags, read_jsonl, small, toy_reward
from pages import AWKWARD, HOSTILE, sample_row, write_jsonl, write_label_page, write_run

import grpo
import ppo
import rewards
from minimal import dpo, reward_model

pytestmark = pytest.mark.browser
RUN = "#rollouts [name=run]"
PHONE = {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "These tests need chromium on the PATH."
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root.
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), chromium_sandbox=not is_root)


@pytest.fixture
def page(browser):
    """A tab with no network. A script's error, a blocked load or an alert fails the test."""
    with browser.new_context(offline=True, has_touch=True) as context:
        tab, faults = context.new_page(), []
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("console", lambda message: faults.append(message.text))
        tab.on("dialog", lambda dialog: dialog.type == "confirm" or faults.append(dialog.dismiss()))
        tab.on("request", lambda request: request.url.startswith(("file:", "blob:")) or faults.append(request.url))
        yield tab
    assert faults == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    page.reload()
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def assert_all_is_visible(block):
    """`block` shows AWKWARD."""
    assert block.text_content() == " a\n\n  b<|endoftext|>U+202EU+0000 שלום"
    assert block.locator(".newline").count() == 2 and block.locator(".space").all_text_contents() == [" ", "  "]


# ---- The viewer ------------------------------------------------------------------------------------------------------


@pytest.fixture
def viewing(page, tmp_path):
    def open_runs(*folders):
        view.main([*map(str, folders), "--output", str(tmp_path / "page.html")])
        page.goto((tmp_path / "page.html").as_uri())

    return open_runs


def test_groups_are_ordered_searched_and_filtered(page, viewing, tmp_path):
    def row(update, score, word):
        parts = {"right": score, "short": 0.5}
        return sample_row(update, score, word, rewards=parts, stopped=word != "cut")

    scores = {"one": 1.0, "none": None, "cut": -2.0, "five": 5.0}
    samples = [row(1, 0.0, "early one"), row(1, 0.0, "early"), *(row(2, x, word) for word, x in scores.items())]
    viewing(write_run(tmp_path / "run", samples, num_generations=2, reward_weights=[1, 4]))
    shown = ".response .text"
    assert texts(page, shown) == list(scores) and texts(page, ".group .who") == [f"update 2, group {n}" for n in (1, 2)]
    assert texts(page, ".part")[:4] == ["right: 1", "short: 0.5 × 4 = 2", "right: none", "short: 0.5 × 4 = 2"]

    page.select_option("#order", "highest")
    assert texts(page, shown) == ["five", "cut", "one", "none"]
    page.select_option("#order", "lowest")
    assert texts(page, shown) == ["cut", "five", "one", "none"]
    page.select_option("#filter", "cut")
    assert texts(page, shown) == ["cut"] and "never stopped" in page.inner_text(".badge")
    page.select_option("#filter", "all")
    page.click("#earlier")
    assert texts(page, shown) == ["early one", "early"] and "zero-variance" in page.inner_text(".group")
    page.select_option("#update", "all")
    page.fill("#search", "ONE")
    assert texts(page, shown) == ["early one", "one", "none"] and page.inner_text("#count") == "3 of 6 responses."


def test_an_episode_reads_as_a_conversation_and_its_tokens_show_their_figures(page, viewing, tmp_path):
    turns = [("policy", "[2*3]"), ("environment", " 6"), ("policy", " so 6")]
    episode = dict(conversation=[{"by": by, "text": text} for by, text in turns], response_mask=[1, 0, 1, 1], length=4)
    tokens = dict(text=["[2*3]", " 6", " so", " 6"], trained=[1, 0, 1, 1], advantage=[2, 0, -1, 0.5], kl=[-3, 0, 1, 0])
    samples = [sample_row(1, 1.0, tokens=tokens, **episode), sample_row(1, 0.0, reply_cut=True, **episode)]
    viewing(write_run(tmp_path / "run", samples))
    assert list(zip(texts(page, ".turn .who"), texts(page, ".turn .text"), strict=True)) == turns * 2
    assert texts(page, ".badge") == ["a reply was truncated"] and texts(page, "#rows .untrained") == [" 6"]

    assert texts(page, "#rows .negative") == [" so"]
    colours = page.locator("#rows .token").evaluate_all("tokens => tokens.map(t => t.style.backgroundColor)")
    assert colours[:3] == ["rgba(60, 150, 230, 0.75)", "", "rgba(240, 140, 20, 0.376)"]
    page.select_option("#colour", "kl")
    assert texts(page, "#rows .negative") == ["[2*3]"]
    page.select_option("#colour", "value")
    assert "no critic's value" in page.inner_text("#meaning")

    page.focus("#search")
    page.keyboard.press("Tab")
    assert page.inner_text("#tip") == "token 1 · advantage 2 · KL -3"
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#tip") == "token 2 · the environment's, so not trained"
    page.hover("#rows .token >> nth=2")
    assert page.inner_text("#tip") == "token 3 · advantage -1 · KL 1"


def test_real_runs_share_the_plots_and_differ_after_the_stop(page, viewing, tiny, tmp_path):
    variants = {"trained": {}, "masked": {"train_past_stop": False}, "unwritten": {"generate_past_stop": False}}
    for name, settings in variants.items():
        cfg = small(ppo, tiny(), output_dir=str(tmp_path / name), response_length=32, stop_after=0, **settings)
        ppo.train(cfg, [toy_reward], PROMPTS)
    viewing(*(tmp_path / name for name in variants), ROOT / "tests/released/grpo_chats")
    page.select_option("#update", "all")
    marks = {}
    for name in variants:
        page.select_option(RUN, name)
        marks[name] = [page.locator(f"#rows {mark}").count() > 0 for mark in (".stop", ".after-stop", ".untrained")]
        rows = [
            row for row in read_jsonl(tmp_path / name / "samples.jsonl") if len(row["response_ids"]) > row["length"]
        ]
        said = "after the stop: " + ("trained" if name == "trained" else "not trained")
        assert texts(page, "#rows .tail") == [said] * len(rows) and (len(rows) > 4 or name == "unwritten")
        page.select_option("#colour", "none")
        assert page.locator("#rows .after-stop").count() == len(rows)
        assert page.locator("#rows .untrained").count() == (len(rows) if name == "masked" else 0)
        page.select_option("#colour", "advantage")
    assert marks == {"trained": [True, True, False], "masked": [True] * 3, "unwritten": [True, False, False]}

    assert page.locator("canvas").count() == 5
    assert texts(page, "#chart-0 .u-label") == ["update", *variants, "grpo_chats"]
    page.click("#chart-0 .u-over", position={"x": 2, "y": 50})
    assert page.input_value("#update") == "1"
    page.click("#other-metrics summary")
    page.wait_for_selector("#other-metrics canvas")
    assert page.locator("canvas").count() == page.locator(".chart").count() > 15 and fits_a_phone(page)


def test_every_response_of_grpo_has_its_advantage_and_a_masked_one_says_so(page, viewing, tiny, tmp_path):
    settings = dict(num_updates=1, batch_size=16, response_length=24, mask_truncated=True)
    grpo.train(small(grpo, tiny(), output_dir=str(tmp_path / "run"), **settings), [toy_reward], PROMPTS)
    viewing(tmp_path / "run")
    rows = read_jsonl(tmp_path / "run/samples.jsonl")
    shown = [float(text.partition(", advantage ")[2]) for text in texts(page, "#rows .score")]
    assert shown == pytest.approx([row["advantage"] for row in rows], rel=0.01) and any(shown)
    assert 0 < texts(page, "#rows .badge").count("no token was trained") == sum(not row["stopped"] for row in rows)


def test_the_viewer_shows_any_text_as_it_is(page, viewing, tmp_path):
    tokens = {"text": [HOSTILE], "trained": [1], "advantage": [1]}
    chat = [{"role": HOSTILE, "content": "שלום, world"}]
    samples = [sample_row(1, 1.0, AWKWARD, prompt=chat), sample_row(1, 1.0, tokens=tokens, extra={HOSTILE: "x" * 300})]
    evaluations = [{"update": n, "score": n, "samples": [[HOSTILE, text]]} for n, text in enumerate(["", "y" * 300])]
    viewing(write_run(tmp_path / "<b>", samples, evaluations, stop_text=HOSTILE))
    assert page.locator("b, img").count() == 0 and texts(page, "#rows .token") == [HOSTILE]
    assert texts(page, ".pair .text") == [HOSTILE, "", "y" * 300] and page.locator(".pair .empty").is_visible()
    assert_all_is_visible(page.locator("#rows .response .text").first)
    assert page.locator(".message .text").evaluate("text => getComputedStyle(text).direction") == "rtl"
    assert fits_a_phone(page)


def test_spaces_and_joiners_are_marked_only_where_they_would_hide(page, viewing, tmp_path):
    viewing(write_run(tmp_path / "run", [sample_row(1, 1.0, "a b\n c 👩\u200d🔬 \u200d")]))
    assert texts(page, ".response .space") == [" "] and texts(page, ".response .invisible") == ["U+200D"]


@pytest.fixture
def two_runs(viewing, tmp_path):
    """The second run's rewards are higher. Each response names its run and its update."""
    for name, weight in ("low", 1), ("high", 9):
        samples = [sample_row(n, 1.0, f"{name} {n} {word}") for n in (1, 2, 3) for word in ("cat", "dog")]
        write_run(tmp_path / name, samples, reward_weights=[weight])
    viewing(tmp_path / "low", tmp_path / "high")


def state_of(page):
    return [page.input_value(control) for control in (RUN, "#update", "#search")] + texts(page, "#rows .response .text")


def test_back_a_reload_and_a_link_show_the_same_run_update_and_search(page, two_runs, tmp_path):
    assert state_of(page) == ["low", "3", "", "low 3 cat", "low 3 dog"]
    page.select_option(RUN, "high")
    page.select_option("#update", "2")
    page.locator("#search").press_sequentially(" dog")
    chosen = ["high", "2", " dog", "high 2 dog"]
    page.click("nav >> text=Curves")
    link = page.url
    (tmp_path / "elsewhere.html").write_text("<p>another page</p>")
    page.goto((tmp_path / "elsewhere.html").as_uri())
    page.go_back()
    assert state_of(page) == chosen
    page.reload()
    assert state_of(page) == chosen
    mailed = page.context.new_page()
    mailed.goto(link)
    assert state_of(mailed) == chosen and mailed.evaluate("scrollY") > 0

    page.go_back()
    page.go_back()  # Typing took no steps of its own.
    page.wait_for_selector("text=high 3 cat")
    assert state_of(page) == ["high", "3", "", "high 3 cat", "high 3 dog"]


def test_an_address_that_names_what_the_page_lacks_misleads_nobody(page, two_runs):
    page.goto(page.url + "#run=gone&update=7&order=<b>")
    page.wait_for_selector("text=has no update 7")
    assert state_of(page) == ["low", "7", ""] and page.input_value("#order") == "sampled"
    page.select_option(RUN, "high")  # A shorter run opens at its last update.
    assert state_of(page)[:2] == ["high", "3"]
    page.go_back()
    page.wait_for_selector("text=has no update 7")
    page.click("#earlier")
    assert state_of(page)[1:] == ["3", "", "low 3 cat", "low 3 dog"] and page.is_disabled("#later")


def test_a_click_on_a_curve_opens_that_run_and_update(page, two_runs):
    size = page.locator("#chart-0 .u-over").bounding_box()
    page.click("#chart-0 .u-over", position={"x": size["width"] / 2, "y": 15})
    assert state_of(page) == ["high", "2", "", "high 2 cat", "high 2 dog"]
    page.click("#chart-0 .u-over", position={"x": 2, "y": size["height"] - 15})
    assert state_of(page) == ["low", "1", "", "low 1 cat", "low 1 dog"]


def test_a_curve_of_zeros_has_a_small_axis(page, viewing, tmp_path):
    page.add_init_script("window.ticks = []; CanvasRenderingContext2D.prototype.fillText = (text) => ticks.push(+text)")
    viewing(write_run(tmp_path / "run", [sample_row(2, 0.0)], reward_weights=[0]))
    assert 0 in page.evaluate("ticks") and max(page.evaluate("ticks")) <= 2


@pytest.mark.parametrize("release", ["today's", "earlier"])
def test_a_damaged_line_and_a_kill_leave_each_response_under_its_prompt(release, page, viewing, tmp_path):
    scores = [0.0, 0.0, 1.0, 0.0] * 2
    samples = [sample_row(n, x, f"to {i // 4}", prompt=f"p{i // 4}") for n in (1, 2) for i, x in enumerate(scores)]
    folder = write_run(tmp_path / "run", samples, num_generations=4, batch_size=8)
    rows = read_jsonl(folder / "samples.jsonl") if release == "today's" else samples
    lines = [json.dumps(row) + "\n" for row in rows]
    lines[2] = lines[2][:30] + "\n"
    (folder / "samples.jsonl").write_text("".join(lines[:14]) + lines[14][:30])
    viewing(folder)

    def groups():
        cards = page.locator(".group").all()
        return [(texts(card, ".text"), "Mean score" in card.inner_text()) for card in cards]

    assert groups() == [(["p0"] + ["to 0"] * 4, True), (["p1"] + ["to 1"] * 2, False)]
    assert "has 6 of its 8 responses" in page.inner_text("#rollout-gaps") and "zero-variance" not in page.inner_text(
        "#rows"
    )
    page.click("#earlier")
    assert groups() == [(["p0"] + ["to 0"] * 3, False), (["p1"] + ["to 1"] * 4, True)]
    assert "has 7 of its 8 responses" in page.inner_text("#rollout-gaps") and "zero-variance" not in page.inner_text(
        "#rows"
    )


def test_all_held_out_responses_are_searched_and_an_environments_words_are_marked(page, viewing, tmp_path):
    turns = [{"by": "policy", "text": "[2*3]"}, {"by": "environment", "text": " 6"}]
    before = [sample_row(0, 0.0, "a guess", prompt=f"p{i}") for i in range(20)]
    after = [sample_row(1, 1.0, "a guess", prompt=f"p{i}") for i in range(20)]
    after[17]["conversation"] = turns
    viewing(write_run(tmp_path / "run", [sample_row(1, 1.0)], [{"update": 0}, {"update": 1}], before + after))
    while page.is_visible("#cases .more"):
        page.click("#cases .more")
    assert texts(page, ".pair .prompt") == [f"p{i}" for i in range(20)]
    page.fill("[name=find]", "[2*")
    assert fits_a_phone(page) and page.inner_text("#found") == "Found before: 0 of 20. Found after: 1 of 20."
    assert texts(page, ".pair .text") == ["p17", "a guess", "[2*3]", " 6"]
    assert texts(page, ".pair .environment .text") == [" 6"] and texts(page, ".pair .score") == ["score 0", "score 1"]


def test_a_long_list_is_shown_in_parts_and_a_bare_model_opens(page, viewing, tmp_path):
    viewing(write_run(tmp_path / "run", [sample_row(1, 1.0)] * 100))
    assert page.locator(".response").count() == 64
    page.click(".more")
    assert page.locator(".response").count() == 100 and page.is_hidden(".more")
    viewing(ROOT / "tests/released/model")
    assert "only a model" in page.inner_text("main")


# ---- The labelling page ----------------------------------------------------------------------------------------------


def saved(page, tmp_path):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    return tmp_path / download.value.suggested_filename


def become(page, name):
    page.fill("#name", name)
    page.keyboard.press("Enter")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def done(page):
    return int(page.inner_text("#count").split()[0])


def click(page, selector):
    """Click, long enough after the last click that the two are no double click."""
    page.clock.run_for(1000)
    page.click(selector)


@pytest.fixture
def three_pairs(page, tmp_path):
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.goto(write_label_page(tmp_path / "my page.html"))
    become(page, "first")


def test_choices_are_undone_kept_counted_and_saved(page, three_pairs, tmp_path):
    assert_all_is_visible(page.locator("#left-response .text"))
    assert page.locator("b, img").count() == 0 and page.is_disabled("#undo") and page.is_disabled("#save")
    click(page, "#tie")
    click(page, "#undo")
    click(page, "#left")
    assert texts(page, ".sides .text") == ["much longer", "short"]
    press(page, "ArrowRight", "u", "ArrowLeft")
    assert fits_a_phone(page)
    become(page, "first")
    assert done(page) == 2 and page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    # The second pair gets the same winner twice, and the third does not. The last key finds nothing left to choose.
    press(page, "ArrowLeft", "ArrowRight", "ArrowLeft", "t")
    assert page.inner_text("#count") == "5 of 5 done"
    assert page.inner_text("#agreement") == page.inner_text("#longer") == "1 of 2 (50%)"
    assert read_jsonl(saved(page, tmp_path)) == [
        {"prompt": f"{HOSTILE}0", "chosen": AWKWARD, "rejected": HOSTILE, "labeller": "first"},
        {"prompt": f"{HOSTILE}1", "chosen": "much longer", "rejected": "short", "labeller": "first"},
        {"prompt": f"{HOSTILE}2", "tie": ["x" * 300, "b"], "labeller": "first"},
    ]


def test_each_labeller_has_their_own_choices_and_can_start_afresh(page, three_pairs):
    press(page, "t", "t")
    click(page, "#leave")
    press(page, "u", "ArrowLeft")  # Nobody is labelling.
    become(page, "  ")
    assert page.is_hidden("#labelling")
    page.locator("#name").press_sequentially("tus <b>")  # These letters are keys of the page too.
    press(page, "Enter", "u")
    assert page.inner_text("#labeller") == "tus <b>" and done(page) == 0
    press(page, "t")
    for answer, left in (lambda dialog: dialog.dismiss(), 1), (lambda dialog: dialog.accept(), 0):
        page.once("dialog", answer)
        click(page, "#afresh")
        assert done(page) == left
    page.reload()
    assert page.is_hidden("#labelling")
    become(page, "First ")
    assert done(page) == 2


def test_choices_from_a_page_that_asked_no_name_go_only_to_who_claims_them(page, three_pairs):
    assert page.is_hidden("#claim")
    page.evaluate("""localStorage.setItem("plain-rlhf label three", '["left","tie"]')""")
    page.reload()
    become(page, "second")
    assert done(page) == 0
    click(page, "#claim")
    assert done(page) == 2 and page.is_hidden("#claim")


def test_other_choices_are_saved_under_another_name_which_the_command_has(page, three_pairs, tmp_path):
    names = []
    for keys in ["t"], ["t"] * 4, [], ["u", "ArrowLeft"]:
        press(page, *keys)
        names.append(saved(page, tmp_path).name)
        assert done(page) < 5 or f"--dataset {names[-1]} " in page.inner_text("#command")
    assert names == [f"my_page-first-{end}.jsonl" for end in ("1", "5", "5", "5-v2")]


def test_one_gesture_is_one_action_at_most(page, three_pairs):
    def hold(key):
        for _ in range(3):
            page.keyboard.down(key)
        page.keyboard.up(key)

    page.dblclick("#left")
    assert done(page) == 1
    press(page, "Space", "Shift+ArrowLeft", "Shift+ArrowRight")
    assert done(page) == 1
    page.clock.run_for(1000)
    page.tap("#right")
    page.tap("#right")
    assert done(page) == 2
    hold("ArrowLeft")
    assert done(page) == 3
    page.focus("#tie")
    hold("Enter")
    assert done(page) == 4
    page.clock.run_for(1000)
    page.dblclick("#undo")
    assert done(page) == 3
    page.focus("#undo")
    hold("Enter")
    assert done(page) == 2


def test_a_choice_in_one_tab_shows_in_another(page, three_pairs):
    other = page.context.new_page()
    other.goto(page.url)
    become(other, "first")
    press(page, "t")
    other.wait_for_selector("#count:has-text('1 of 5')")
    assert done(other) == 1


def test_storage_is_first_opened_when_a_name_is_given(page, three_pairs):
    """Chromium may silently give a page that opens its storage while loading an empty one, which keeps nothing."""
    page.add_init_script("""
        window.uses = new Set();
        Object.defineProperty(window, "localStorage", { get() { uses.add("localStorage"); } });
        const listen = addEventListener;
        window.addEventListener = (type, ...rest) => { uses.add(type); listen(type, ...rest); };
    """)
    page.reload()
    ways_to_open = {"localStorage", "storage"}  # to read it, and to listen for its changes
    assert not ways_to_open & set(page.evaluate("[...uses]"))
    become(page, "first")
    assert ways_to_open <= set(page.evaluate("[...uses]"))


def test_a_browser_that_keeps_nothing_still_works_and_says_so(page, three_pairs):
    assert page.is_hidden("#not-kept")
    page.add_init_script("Object.defineProperty(window, 'localStorage', { get() { throw new Error('forbidden'); } })")
    page.reload()
    become(page, "first")
    press(page, "ArrowLeft", "t")
    assert page.is_visible("#not-kept") and done(page) == 2


@pytest.mark.parametrize("kind", ["gpt2", "llama"], ids=["text", "chats"])
def test_all_three_scripts_train_on_the_saved_file(kind, page, tiny, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    words = flags(dataset=tmp_path / "prompts.jsonl", output=tmp_path / "label.html", pairs=12, response_length=6)
    label.main([tiny(kind), *words, "--device", "cpu"])
    page.goto((tmp_path / "label.html").as_uri())
    become(page, "rule")
    tied = texts(page, ".sides .text")
    while page.is_hidden("#results"):  # The rule: the text that sorts first, except in the first pair.
        left, right = texts(page, ".sides .text")
        page.keyboard.press("t" if {left, right} == set(tied) else "ArrowLeft" if left < right else "ArrowRight")
    assert re.search(r"3 of 3 \(100%\)", page.inner_text("#agreement"))
    file = saved(page, tmp_path)
    tie, *rows = read_jsonl(file)
    text_of = (lambda response: response) if kind == "gpt2" else (lambda response: response[0]["content"])
    assert "tie" in tie and len(rows) == 11 and all(text_of(row["chosen"]) < text_of(row["rejected"]) for row in rows)

    given = dict(model=tiny(kind), dataset=str(file), device="cpu", batch_size=4)
    for script in dpo, reward_model:
        monkeypatch.setattr(
            sys, "argv", ["script.py", *flags(**given, num_updates=1, output_dir=tmp_path / script.__name__)]
        )
        script.main()
        assert len(read_jsonl(tmp_path / script.__name__ / "metrics.jsonl")) == 1
    run = rewards.train(rewards.Config(**given, max_length=48, normalize_samples=4, output_dir=str(tmp_path / "full")))
    assert len(run.train_set) + len(run.eval_set) == 11
