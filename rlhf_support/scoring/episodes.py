"""Keeping track of whose turn it is, and adding the environment's replies to a response."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf_support.console import InputError, require, warn
from rlhf_support.data.prompt_ids import most_characters
from rlhf_support.data.stop_tokens import declared_eos_ids, has_stop_text
from rlhf_support.data.templates import TemplateError, encode, end_of_turn, write_chat
from rlhf_support.models.loading import check_embeddings
from rlhf_support.protocols import AnyConfig, AnyRun, DataSettings
from rlhf_support.rollouts import Rollout, is_chat, pad
from rlhf_support.scoring.reward_models import with_answer
from rlhf_support.scoring.user_functions import Episode, call_function, for_rows, import_function, name_of
from rlhf_support.settings import can_stop


def find_environment(cfg: AnyConfig, environment: Any) -> Callable | None:
    """Return the environment's function, if the run has one."""
    if environment is None:
        environment = cfg.environment
    if environment is None:
        require(cfg.max_turns <= 1 or cfg.replay, "--max_turns needs an --environment, to answer between the turns.")
        return None
    if isinstance(environment, str):
        environment = import_function(environment, "environment", "--environment as module.function or file.py:name")
    require(callable(environment), f"The environment must be a function, not {environment!r:.80}.")
    require(can_stop(cfg), "The environment answers when a turn stops. Give --stop_token or --stop_text.")
    return environment


class Turns:
    """Knows whose turn it is in each row that is being sampled. With no environment or stop text, it does nothing."""

    def __init__(self, run: AnyRun, batch: Rollout) -> None:
        self.run = run
        self.episodes = []
        if run.environment is not None or run.cfg.stop_text:
            self.episodes = list(map(Episode, batch.examples, batch.episode_id.tolist(), batch.row_numbers.tolist()))

    def insert_replies(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """Return each row's next token [rows, 1]: the environment's if it is replying, or else the drawn one."""
        if not self.episodes:
            return tokens
        episodes = [self.episodes[row] for row in rows.tolist()]
        for episode, drawn in zip(episodes, tokens[:, 0].tolist(), strict=True):
            episode.token_turns.append(episode.token_turns[-1] if episode.unwritten else episode.turns)
            episode.mask.append(0 if episode.unwritten else 1)
            episode.ids.append(episode.unwritten.pop(0) if episode.unwritten else drawn)
        return torch.tensor([episode.ids[-1:] for episode in episodes], device=tokens.device)

    def end_turns(self, rows: Tensor, stopped: Tensor) -> Tensor:
        """Let the environment answer the rows whose turn has just ended. Return which episodes [rows] are over."""
        if not self.episodes:
            return stopped
        episodes = [self.episodes[row] for row in rows.tolist()]
        waiting = []
        for episode, is_stop_token in zip(episodes, stopped.tolist(), strict=True):
            if episode.over or not episode.mask[-1]:  # Only the policy's own tokens can end a turn.
                continue
            if is_stop_token or has_stop_text(self.run, episode.ids[episode.last_turn :]):
                if self.may_go_on(episode):
                    waiting.append(episode)
                else:
                    episode.over = True
        if waiting and self.run.environment:
            call_environment(self.run, self.run.environment, sorted(waiting, key=lambda each: each.row_number))
        return torch.tensor([episode.over for episode in episodes], device=stopped.device)

    def may_go_on(self, episode: Episode) -> bool:
        cfg = self.run.cfg
        has_turns_left = cfg.max_turns == 0 or episode.turns < cfg.max_turns
        return self.run.environment is not None and has_turns_left and len(episode.ids) < cfg.response_length

    def add_columns(self, rollout: Rollout) -> Rollout:
        """Note in the sampled rollout who wrote each token, and in which turn."""
        if self.run.environment is None:
            return rollout
        mask, _ = pad([episode.mask for episode in self.episodes], self.run.cfg.response_length)
        token_turns, _ = pad([episode.token_turns for episode in self.episodes], self.run.cfg.response_length)
        return rollout.with_columns(
            response_mask=mask.bool(),
            token_turns=token_turns,
            last_turn=torch.tensor([episode.last_turn for episode in self.episodes]),
            turns=torch.tensor([episode.turns for episode in self.episodes]),
            reply_cut=torch.tensor([episode.reply_cut for episode in self.episodes]),
            logged=[episode.logged for episode in self.episodes],
        )


def call_environment(run: AnyRun, environment: Callable, episodes: list[Episode]) -> None:
    """Ask the environment to answer some episodes, and queue its replies. Those that get None are over."""
    name = name_of(environment)
    duty = f"The environment {name} must return text, a list of messages or None for each of {len(episodes)} episodes"
    for episode, reply in zip(episodes, call_function(run, environment, episodes, duty), strict=True):
        if reply is None:
            episode.over = True
            continue
        if not isinstance(reply, str) and not is_chat(reply):
            raise InputError(f"{duty}, but it gave {reply!r:.80} {for_rows(run, [episode])}")
        try:
            ids = text_reply(run, reply) if isinstance(reply, str) else message_reply(run, episode, reply)
            check_embeddings(run.policy, run.tokenizer, [ids])
        except TemplateError as error:
            remedy = "Let it reply with text, written in the form that the model expects."
            raise InputError(f"The environment {name} replied with messages. {error.fault}. {remedy}") from error
        except Exception as error:  # Half of a surrogate pair, for one, is no text to a tokenizer.
            fault = f"The environment {name} replied {reply!a:.80}, which cannot be encoded"
            raise InputError(f"{fault}: {error}") from error
        room = run.cfg.response_length - len(episode.ids)
        if len(ids) > room:
            episode.reply_cut = True
            warn(run, "A reply from the environment was cut, to fit --response_length. See episode/cut_replies.")
        episode.unwritten = ids[:room]
        episode.last_turn = len(episode.ids) + len(episode.unwritten)
        if len(ids) < room:
            episode.turns += 1


def text_reply(run: AnyRun, text: str) -> list[int]:
    """Return the ids that add a text to an episode, just as it is."""
    # Some tokenizers put a space before any text that they encode. After a line break they do not.
    text = text[: most_characters(run.cfg.response_length)]
    line_break = encode(run.tokenizer, "\n")
    ids = encode(run.tokenizer, "\n" + text)
    if ids[: len(line_break)] == line_break:
        return ids[len(line_break) :]
    return encode(run.tokenizer, text)


def message_reply(run: AnyRun, episode: Episode, reply: list[dict]) -> list[int]:
    """Return the ids that the chat template writes between the policy's stop and its next words."""
    # The policy's own tokens are never decoded and encoded again, which could change them. In the chat that the
    # template sees, a placeholder stands for each of its turns, and we keep what follows the last one.
    placeholder = "THE-TURN-OF-THE-POLICY"
    if not episode.messages:
        episode.messages = with_answer(run, episode.example, [])[:-1]
    episode.messages += [{"role": "assistant", "content": placeholder}, *reply]
    cfg = DataSettings.of(run.cfg)
    text = write_chat(cfg, run.tokenizer, episode.messages, episode.example.columns, num_replies=len(reply))
    ids = text_reply(run, text.rpartition(placeholder)[2])

    # That begins with the token that ends a turn, perhaps after a space. The policy may have written it already, or
    # another of the model's end tokens in its place, as Llama 3.1 does after a call.
    ends = [episode.ids[-1]]
    if episode.ids[-1] in declared_eos_ids(run):
        ends += end_of_turn(run.tokenizer)
    if ids[:1] and ids[0] in ends:
        return ids[1:]
    if ids[1:2] and ids[1] in ends and not run.tokenizer.decode(ids[:1]).strip():
        return ids[2:]
    return ids
