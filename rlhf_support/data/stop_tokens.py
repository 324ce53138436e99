"""Finding the tokens, and the text, that end a turn."""

import numpy as np
import torch
from torch import Tensor

from rlhf_support.console import require
from rlhf_support.data.prompt_ids import one_token
from rlhf_support.data.templates import end_of_turn, has_chats
from rlhf_support.models.loading import check_embeddings
from rlhf_support.protocols import AnyRun
from rlhf_support.rollouts import Rollout, in_last_turn


def find_stop_ids(run: AnyRun) -> Tensor:
    """Return the tokens that end a turn."""
    cfg = run.cfg
    ids = []
    if cfg.stop_token_id is not None:
        size = len(run.policy.get_output_embeddings().weight)
        require(0 <= cfg.stop_token_id < size, f"--stop_token_id must be from 0 to {size - 1} for this model.")
        ids = [cfg.stop_token_id]
    elif cfg.stop_token == "eos":
        ids = declared_eos_ids(run)
        if has_chats(run):
            ids += end_of_turn(run.tokenizer)
        require(ids, f"{cfg.model} declares no EOS token. Give --stop_token or --stop_token_id.")
    elif cfg.stop_token != "none":
        ids = [one_token(run.tokenizer, cfg.stop_token)]
        check_embeddings(run.policy, run.tokenizer, [ids])
    return torch.tensor(ids, dtype=torch.long).unique()


def declared_eos_ids(run: AnyRun) -> list[int]:
    """A chat model often declares several, such as end of turn and end of text, and in several places."""
    places = [run.tokenizer, run.policy.config, run.policy.generation_config]
    declared = [getattr(place, "eos_token_id", None) for place in places]
    return [int(token) for entry in declared if entry is not None for token in np.ravel(entry)]


def has_stop_text(run: AnyRun, turn: list[int]) -> bool:
    """Say whether a turn, which had not written --stop_text before its last token, has written it now."""
    # A text can be spelled with tokens in many ways, so we look for it in the decoded end of the turn. No token is
    # shorter than a byte. The decoded text is only looked at: what is trained stays the ids that were sampled.
    stop = run.cfg.stop_text
    return bool(stop) and stop in run.tokenizer.decode(turn[-len(stop.encode()) - 1 :])


def text_stops(run: AnyRun, rollout: Rollout) -> Tensor:
    """Mark the token [B, T] with which each row's last turn first completes --stop_text."""
    stops = torch.zeros_like(rollout.response_ids, dtype=torch.bool)
    if not run.cfg.stop_text:
        return stops
    for row, mask in enumerate(in_last_turn(rollout)):
        turn = rollout.response_ids[row, mask].tolist()
        for count, position in enumerate(mask.nonzero()[:, 0], 1):
            if has_stop_text(run, turn[:count]):
                stops[row, position] = True
                break
    return stops
