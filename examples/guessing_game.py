"""An environment with state: the policy guesses a number.

The environment remembers each episode's wrong guesses under its id, and the reward reads them. The environment hears
only of turns that end. A policy that never ended its turn would lose nothing for wrong guesses, and could still be
right by luck. So an episode that has not `stopped` scores less than any fair one.
"""

import re
from collections import defaultdict

import grpo

wrong_guesses: dict[int, list[int]] = defaultdict(list)


def guess_in(text: str) -> int:
    numbers = re.findall(r"\d+", text)
    return int(numbers[-1]) if numbers else 0


def game(episode_id: list[int], last_turn_text: list[str], secret: list[int]) -> list:
    replies: list = []
    for episode, text, number in zip(episode_id, last_turn_text, secret, strict=True):
        guess = guess_in(text)
        if guess == number:
            replies.append(None)
            continue
        hint = "Higher." if guess < number else "Lower."
        if guess in wrong_guesses[episode]:
            hint = "Again? " + hint
        wrong_guesses[episode].append(guess)
        replies.append([{"role": "user", "content": hint}])
    return replies


def reward(episode_id: list[int], last_turn_text: list[str], secret: list[int], stopped: list[bool]) -> list[float]:
    scores = []
    for episode, text, number, has_stopped in zip(episode_id, last_turn_text, secret, stopped, strict=True):
        cost = 0.1 * len(wrong_guesses.pop(episode, []))
        scores.append((guess_in(text) == number) - cost if has_stopped else -1)
    return scores


games = [{"prompt": "Guess my number, from 1 to 9. Say only a number.", "secret": n} for n in range(1, 10)]
cfg = grpo.Config(max_turns=4, response_length=48, num_updates=3)
run = grpo.train(cfg, [reward], games, environment=game)
