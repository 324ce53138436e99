"""The warm start's data: the model's own answers to plain requests, edited by rule to obey constraints.

RL can reinforce only what the policy already does sometimes. This model hardly ever writes a postscript or puts its
answer in quotes, so a little supervised fine-tuning comes first. Its own words are text that it already finds likely.
Nearly all of the loss is therefore in the edits, which are what we want it to learn.
"""

import random
import re
from dataclasses import asdict

import torch
import transformers
from constraints import KINDS, TRAINED, obeys, words
from prompts import TRAIN_TOPICS, WORDS, make_constraints, make_request, some_kinds, write_prompt
from reward import is_answer, unasked
from tqdm import tqdm

FULL_ANSWER = 18  # word triples of its own. A demonstration should say more than the least that the reward accepts.


def own_answers(model_name: str, requests: list[str], length: int, bf16: bool) -> list[str]:
    """Return the model's likeliest answer to each request, of up to `length` tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    answers = []
    for start in tqdm(range(0, len(requests), 96), "Writing answers", unit="batch"):
        chats = [[{"role": "user", "content": request}] for request in requests[start : start + 96]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=length, do_sample=False)
        answers += tokenizer.decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


def tidy(answer: str) -> str:
    """Return an answer's whole sentences, with none of the model's own formatting."""
    answer = re.sub(r"(?m)^(\d+\.|-) |[*<>\"#]", "", answer)  # list marks, bold type and quotes
    answer = re.sub(r"[^.!?\n]*:\n+|(?m:^(Sure|Title|Subject)\b.*\n+)", "\n", answer)  # "Here is a poem:"
    whole = re.match(r"(?s).*[a-z)][.!?](?=\s|\Z)", answer)
    return re.sub(r"\n{3,}", "\n\n", whole[0]).strip() if whole else ""


def demonstrate(request: dict, answer: str, kinds: list[str]) -> dict | None:
    """Draw constraints, and edit an answer to obey them. Return None if no such edit earns the full reward."""
    names = some_kinds(kinds)
    # No rule can work a given word into a text and leave good English. So we ask for words that it has already.
    # A few more make sure that there are two to draw.
    candidates = [word for word in words(answer) if len(word) > 3] + WORDS[:4]
    for _ in range(200):  # A draw may ask for more bullet points, say, than the answer has parts. Then we draw again.
        constraints = make_constraints(names, request, candidates)
        text = answer
        for constraint in sorted(constraints, key=lambda each: TRAINED.index(each.kind)):
            text = KINDS[constraint.kind].edit(text, constraint)
        prompt = write_prompt(request, constraints)
        is_full = is_answer(text, prompt, request["topic"], FULL_ANSWER)
        is_plain = unasked([text], [list(map(asdict, constraints))]) == [0]
        if is_plain and is_full and all(obeys(text, each) for each in constraints):
            return {"prompt": prompt, "completion": text}
    return None


def demonstrations(model_name: str, count: int, kinds: list[str], bf16: bool, length: int = 72) -> list[dict]:
    """Return `count` rows of a prompt and its completion. An answer serves a few times, with new constraints."""
    requests = [make_request(TRAIN_TOPICS) for _ in range(count // 3)]
    answers = map(tidy, own_answers(model_name, [each["request"] for each in requests], length, bf16))
    usable = []
    for request, answer in zip(requests, answers, strict=True):
        is_refusal = "sorry" in answer
        if is_answer(answer, request["request"], request["topic"], FULL_ANSWER) and not is_refusal:
            usable.append((request, answer))

    rows = []
    for _ in range(8):  # More uses of one answer would teach it by heart.
        for request, answer in random.sample(usable, len(usable)):
            if row := demonstrate(request, answer, kinds):
                rows.append(row)
    if len(rows) < count:
        raise SystemExit(f"Only {len(usable)} of {len(requests)} answers were usable. Give a chat model as --model.")
    return rows[:count]
