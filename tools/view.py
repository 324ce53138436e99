"""See what a run did: python tools/view.py runs/a [runs/b ...] --output page.html

The page is one file, which opens with no server and no network. It has each run's settings, its held-out metrics and
responses before and after training, the curves, and the rollouts with their tokens in colour.
"""

from collections.abc import Sequence
from pathlib import Path

from rlhf_tools.command import check_output, new_parser
from rlhf_tools.curves import charts_of
from rlhf_tools.held_out import held_out_responses
from rlhf_tools.page import size_in_page, write_page
from rlhf_tools.rollouts import choose_rollouts
from rlhf_tools.runs import Row, Run, read_folder, reward_weights, run_folder_of, short_names
from rlhf_tools.settings import changed_settings, escaped, script_of
from rlhf_tools.summary import facts_of, gaps_of, held_out_figures, how_chosen, rollout_gaps

from rlhf_support.console import require, say, short_errors

PAGE_SIZE = 18_000_000  # the most bytes of data in a page, so that it can still be mailed


def write_view(runs: list[Run], output: Path, updates: Sequence[int] = ()) -> None:
    charts = charts_of(runs)
    room = (PAGE_SIZE - size_in_page(charts)) / len(runs)
    names = short_names([run.folder for run in runs])
    shown = [shown_run(run, name, room, updates) for run, name in zip(runs, names, strict=True)]
    write_page(output, "view", runs=shown, charts=charts, data={"runs": shown, "charts": charts})


def shown_run(run: Run, name: str, room: float, updates: Sequence[int]) -> Row:
    """Return all that the page has of a run, in about `room` bytes at most."""
    held_out = held_out_responses(run, room / 2, updates)
    rollouts = choose_rollouts(run, room - size_in_page(held_out), updates)
    return {
        "name": escaped(name),
        "facts": {title: escaped(fact) for title, fact in facts_of(run).items()},
        "settings": changed_settings(run),
        "knows_defaults": script_of(run) is not None,
        "held_out_prompts": run.settings.get("held_out_prompts", "count not recorded"),
        "figures": held_out_figures(run),
        "gaps": gaps_of(run),
        "held_out": held_out,
        "updates": rollouts.updates,
        "rollout_gaps": rollout_gaps(run, rollouts),
        "how_chosen": how_chosen(rollouts, updates),
        "reward_weights": list(reward_weights(run).items()),
        "batch_size": run.settings.get("batch_size"),
        "group_size": run.group_size,
        "is_ppo": run.script == "ppo.py",
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="run folders of any script")
    parser.add_argument("--output", type=Path, default="run.html", help="the page to write (default: run.html)")
    parser.add_argument("--updates", nargs="+", type=int, default=[], help="keep only these updates' rollouts")
    args = parser.parse_args(argv)
    with short_errors():
        check_output(args.output, mark='<meta name="generator" content="plain-rlhf view">')
        runs = [read_folder(folder) for folder in dict.fromkeys(map(run_folder_of, args.folders))]
        last = max(run.settings.get("num_updates", 0) for run in runs)
        require(all(1 <= update <= last for update in args.updates), f"--updates must be from 1 to {last}.")
        write_view(runs, args.output, args.updates)
    say(f"Wrote {args.output} ({args.output.stat().st_size / 1e6:.1f} MB). Open it in a browser.")


if __name__ == "__main__":
    main()
