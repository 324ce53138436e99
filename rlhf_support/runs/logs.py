"""Writing a run's metrics, samples and evaluations, and saying when to evaluate and to save."""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from rlhf_support import models
from rlhf_support.console import command_line, rank, require, say
from rlhf_support.protocols import AnyConfig, AnyRun
from rlhf_support.rollouts import Prompt, Rollout, Row, as_chat, chat_text
from rlhf_support.runs.checkpoints import CHECKPOINT, identify, load_checkpoint, save_checkpoint
from rlhf_support.runs.run_folder import choose_folder, contents, keep_script, write_settings
from rlhf_support.runs.samples import sample_rows
from rlhf_support.runs.trackers import start_tracker
from rlhf_support.safe_writing import lock, to_json, write_then_rename
from rlhf_support.settings import can_stop

LOGS = ("metrics.jsonl", "samples.jsonl", "eval.jsonl", "held_out.jsonl")


@dataclass
class Log:
    """An open run folder. Only the first process writes to it."""

    folder: Path
    identity: Row  # See `identify`.
    trackers: list[Callable] = field(default_factory=list)
    progress_bar: tqdm | None = None
    extended: bool = False  # whether this is a resumed run that has been given more updates


@contextmanager
def open_log(run: AnyRun, requested: AnyConfig, folder: Path, name: str, script: str | None) -> Iterator[Log]:
    """Start or resume a run folder. When the block ends, save the policy and show what training changed."""
    cfg = run.cfg
    log = Log(folder, identify(run))
    notes = contents(run)
    with ExitStack() as on_exit:
        if rank() == 0:
            on_exit.enter_context(lock(folder))
            # Another run may have come while this one was loading.
            choose_folder(replace(requested, output_dir=str(folder)), name)
        log_sizes = {}
        if (folder / CHECKPOINT).exists():
            log_sizes = load_checkpoint(run, folder, log.identity)["log_sizes"]
            log.extended = 0 < run.updates_done and models.planned_updates(folder) < cfg.num_updates
        done = run.updates_done
        models.require_same(done, f"Put {folder} on a disk that all can see.")
        say(f"Run folder: {folder}" + (f", resumed after update {done}" if done else ""))

        if rank() == 0:
            write_settings(run, requested, f"{name}.py", folder, notes)
            keep_script(script, folder, done)
            for log_name in LOGS:  # Rows written after the checkpoint are about to be written again.
                with open(folder / log_name, "ab") as file:
                    file.truncate(min(log_sizes.get(log_name, 0), file.tell()))
            # A user's model object is trained in place. If the run is cut short and given the same object again,
            # only this checkpoint can tell that it is no longer the model that the run began with.
            if run.from_object and done == 0 and cfg.num_updates:
                save_progress(run, log)
            log.trackers = [start_tracker(cfg, tracker, folder, done, on_exit) for tracker in cfg.report_to]

        say(f"The first prompt: {run.tokenizer.decode(run.train_set[0].prompt_ids)!r}")
        yield log
        if rank() == 0:
            finish(run, folder)


def updates_left(run: AnyRun, log: Log) -> Iterable[int]:
    """Return the numbers of the updates that are still to be done, as a progress bar."""
    total = run.cfg.num_updates
    updates = range(run.updates_done + 1, total + 1)
    quiet = rank() > 0 or total == 0
    log.progress_bar = tqdm(updates, total=total, initial=run.updates_done, unit="update", disable=quiet)
    return log.progress_bar


def is_due(cfg: AnyConfig, update: int, every: int) -> bool:
    return update == cfg.num_updates or (every > 0 and update % every == 0)


def evaluation_is_due(run: AnyRun, update: int) -> bool:
    """Update 0 stands for the start of a new run."""
    cfg = run.cfg
    evaluates = run.eval_set and (cfg.eval_every or cfg.num_updates == 0)
    return bool(evaluates) and update >= run.updates_done and is_due(cfg, update, cfg.eval_every)


def save_if_due(run: AnyRun, log: Log, update: int) -> None:
    if is_due(run.cfg, update, run.cfg.save_every) and rank() == 0:
        save_progress(run, log)


def save_progress(run: AnyRun, log: Log) -> None:
    log_sizes = {name: (log.folder / name).stat().st_size for name in LOGS}
    save_checkpoint(run, log.folder, log.identity | {"log_sizes": log_sizes})


def record(run: AnyRun, log: Log, update: int, rollout: Rollout, metrics: dict[str, float]) -> None:
    """Log an update's samples and metrics."""
    samples = sample_rows(run, rollout, update)
    append(log, "samples.jsonl", samples)
    append(log, "metrics.jsonl", [{"update": update} | metrics])
    track(log, update, metrics)

    shown = {name: f"{metrics[f'objective/{name}']:.2f}" for name in ("score", "kl") if f"objective/{name}" in metrics}
    if can_stop(run.cfg):
        shown["truncated"] = f"{int((~rollout.stopped).sum())}/{len(rollout)}"
    if log.progress_bar is not None:
        log.progress_bar.set_postfix(shown, refresh=False)
    if update % 10 == 1:
        for row in samples[0], samples[-1]:
            say(f"update {update}, score {row['score']:+.2f}: {brief(row['prompt'])} -> {row['response']!r}")


def record_evaluation(log: Log, update: int, row: Row) -> None:
    append(log, "held_out.jsonl", [{"update": update} | each for each in getattr(row.get("samples"), "rows", [])])
    append(log, "eval.jsonl", [{"update": update} | row])
    track(log, update, {f"eval/{name}": value for name, value in row.items() if name != "samples"})
    say(f"Held out, after {update} updates: score {row['score']:.2f}, kl {row['kl']:.2f}")


def finish(run: AnyRun, folder: Path) -> None:
    """Save the policy, and only then show how it has changed, so that nothing can lose it."""
    if run.cfg.num_updates:
        require(any(run.optimizer.state.values()), "No step was taken, so no model is saved. See the warnings.")
        if not (folder / "model/update.txt").exists() or models.saved_update(folder) != run.updates_done:
            write_then_rename(folder / "model", partial(save_policy, run))
    evaluations = [json.loads(line) for line in (folder / "eval.jsonl").read_text().splitlines()]
    if evaluations:
        show_evaluations(evaluations, len(run.eval_set))
    if run.cfg.num_updates and can_stop(run.cfg):
        metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        truncated = round(sum(1 - row.get("response/stopped", 1) for row in metrics) * run.cfg.batch_size)
        limit = f"--response_length {run.cfg.response_length}"
        say(f"\nIn training, {truncated} of {len(metrics) * run.cfg.batch_size} responses were truncated at {limit}.")
    if run.cfg.num_updates:
        say(f"\nThe trained model is in {folder / 'model'}")
    viewer = "rlhf-view" if shutil.which("rlhf-view") else "python tools/view.py"
    say(f"To see what the run did: {viewer} {command_line(folder)} --output run.html")


def save_policy(run: AnyRun, folder: Path) -> None:
    """Save the policy so that the library's `generate` stops where training did, if that was at its end of turn."""
    settings = run.policy.generation_config
    declared = set(np.ravel([] if settings.eos_token_id is None else settings.eos_token_id).tolist())
    if run.cfg.stop_token == "eos" and not declared.issuperset(run.stop_ids.tolist()):
        settings.eos_token_id = run.stop_ids.tolist()
    models.save_model(run.policy, run.tokenizer, run.updates_done, folder)


def show_evaluations(rows: list[Row], num_prompts: int) -> None:
    """Print the first and the last evaluation side by side."""
    shown = {"before": rows[0]}
    if len(rows) > 1:
        shown["after"] = rows[-1]
    say("\n" + "".join(f"{when:>8} " for when in shown), f" on {num_prompts} held-out prompts")
    for name in rows[-1]:
        if name not in ("update", "samples"):
            figures = [math.nan if row.get(name) is None else row[name] for row in shown.values()]
            say(*(f"{figure:8.2f}" for figure in figures), " ", name)
    for samples in zip(*(row["samples"] for row in shown.values()), strict=False):
        prompt, _ = samples[0]
        say(f"\n{brief(prompt)}")
        for when, (_, response) in zip(shown, samples, strict=True):
            say(f"  {when:>6}: {response!r}")


def brief(prompt: Prompt) -> str:
    """Return the end of a prompt, for printing."""
    text = chat_text(as_chat(prompt)[-1:])
    return repr(text if len(text) <= 80 else "..." + text[-77:])


def append(log: Log, name: str, rows: list[Row]) -> None:
    if rank() == 0:
        with open(log.folder / name, "a") as file:
            file.writelines(to_json(row) + "\n" for row in rows)


def track(log: Log, update: int, metrics: dict[str, float]) -> None:
    for send in log.trackers:
        send(metrics, step=update)
