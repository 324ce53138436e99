"""Turning a rollout into the rows of samples.jsonl."""

import itertools

from rlhf_support.protocols import AnyRun, Tokenizer
from rlhf_support.rollouts import Rollout, Row, last_true
from rlhf_support.scoring.user_functions import Episode, episodes_of, response_texts


def sample_rows(run: AnyRun, rollout: Rollout, update: int) -> list[Row]:
    """Return a rollout as rows of samples.jsonl, with all that --replay and the viewer need."""
    rows: list[Row] = [{"update": update} | row for row in response_rows(run, rollout)]
    group_size = getattr(run.cfg, "num_generations", None)
    for i, row in enumerate(rows):
        row["trained_to"] = int(last_true(rollout.mask[[i]])) + 1
        if group_size:
            row["group"] = i // group_size
        if hasattr(rollout, "advantages") and rollout.advantages.dim() == 1:
            row["advantage"] = float(rollout.advantages[i])

    # Numbers for every token would swell the file, so only the first two rows, the best and the worst get them.
    scores = rollout.scores.nan_to_num(float(rollout.scores.nanmean()))
    for i in {0, min(1, len(rows) - 1), int(scores.argmax()), int(scores.argmin())}:
        rows[i]["tokens"] = token_figures(run, rollout[[i]], rows[i]["response_ids"])
    return rows


def response_rows(run: AnyRun, rollout: Rollout) -> list[Row]:
    """Return what is logged of every scored response, in training or held out."""
    texts = response_texts(run, rollout)
    rows = []
    for i, episode in enumerate(episodes_of(rollout.with_columns(lengths=rollout.sampled))):
        example = episode.example
        length = int(rollout.lengths[i])
        row: Row = {"row": i, "prompt": example.prompt, "response": texts[i], "score": float(rollout.scores[i])}
        row |= {"prompt_ids": example.prompt_ids, "response_ids": episode.ids, "response_mask": episode.mask}
        row |= {"columns": example.columns, "length": length, "stopped": episode.stopped}
        row["rewards"] = dict(zip(run.rewards, rollout.raw_scores[i].tolist(), strict=True))
        if len(episode.ids) > length:
            row["after_stop"] = run.tokenizer.decode(episode.ids[length:])
        if example.reward_ids != example.prompt_ids:
            row["reward_ids"] = example.reward_ids
        if episode.last_turn:
            row["last_turn"] = episode.last_turn
        if episode.has_environment:
            row |= {"token_turns": episode.token_turns, "conversation": conversation(run, episode, length)}
            row["reply_cut"] = hasattr(rollout, "reply_cut") and bool(rollout.reply_cut[i])
        if hasattr(rollout, "sampler_logprobs"):
            row["sampler_logprobs"] = rollout.sampler_logprobs[i, : len(episode.ids)].tolist()
        if episode.logged["extra"]:
            row["extra"] = episode.logged["extra"]
        rows.append(row)
    return rows


def conversation(run: AnyRun, episode: Episode, length: int) -> list[dict[str, str]]:
    """Return the first `length` tokens of an episode as the policy's turns and the environment's replies."""
    stretches = []
    for (_, by_policy), places in itertools.groupby(range(length), lambda t: (episode.token_turns[t], episode.mask[t])):
        text = run.tokenizer.decode([episode.ids[t] for t in places])
        stretches.append({"by": "policy" if by_policy else "environment", "text": text})
    return stretches


def token_figures(run: AnyRun, row: Rollout, ids: list[int]) -> dict[str, list]:
    """Return the text of each token in a rollout of one row, whether it was trained, and the figures that it has."""
    figures = {}
    if hasattr(row, "advantages"):
        figures["advantage"] = row.advantages.view(1, -1).where(row.mask, 0)
    if hasattr(row, "ref_logprobs"):
        figures["kl"] = (row.logprobs - row.ref_logprobs).where(row.mask, 0)
    if hasattr(row, "values"):
        figures |= {"kl": row.kl, "reward": row.rewards, "value": row.values}
    count = len(ids)
    texts = token_texts(run.tokenizer, row.examples[0].prompt_ids[-1:], ids)
    rounded = {name: [float(f"{x:.4g}") for x in column[0, :count].tolist()] for name, column in figures.items()}
    return {"text": texts, "trained": row.mask[0, :count].int().tolist()} | rounded


def token_texts(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> list[str]:
    """Return the text that each token adds. A character that takes several tokens goes to the last of them."""
    texts = []
    waiting: list[int] = []
    for count, token in enumerate(ids, 1):
        waiting.append(token)
        start, whole = tokenizer.decode([before, before + waiting])  # Alone, a token could lose its leading space.
        if whole.endswith("\N{REPLACEMENT CHARACTER}") and len(waiting) < 4 and count < len(ids):
            texts.append("")
        else:
            texts.append(whole[len(start) :])
            before = waiting
            waiting = []
    return texts
