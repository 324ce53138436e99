"""A language model as the judge.

The score is the judge's log-odds of "Yes" against "No", which ranks responses more finely than a sampled verdict would.
A judge this small is easy to fool, so read the samples.
"""

from transformers import AutoModelForCausalLM, AutoTokenizer

import ppo

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
judge, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
yes, no = tokenizer.convert_tokens_to_ids(["Yes", "No"])


def verdict(completions: list[str]) -> list:
    scores = []
    for text in completions:
        chat = [{"role": "user", "content": f"Is this sentence cheerful? {text}"}]
        logits = judge(**tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")).logits
        scores.append(logits[0, -1, yes] - logits[0, -1, no])
    return scores


run = ppo.train(ppo.Config(num_updates=10, learning_rate=1e-4, output_dir="runs/judged"), [verdict])
