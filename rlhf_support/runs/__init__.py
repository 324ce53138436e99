"""Setting a run up, and keeping its folder.

older_runs       opening what earlier releases stored
checkpoints      weights on disk, and telling one run from another
run_folder       choosing a folder, and resuming its settings
samples          the rows of samples.jsonl
metrics          the metrics that both trainers report
trackers         TensorBoard, wandb and trackio
logs             writing metrics, samples and evaluations, and saving when due
setting_up       from settings to a `Run`, and the command line
sampler_check    testing a script's passes against the model's own
"""

from rlhf_support.runs.older_runs import upgrade_settings
from rlhf_support.runs.checkpoints import weights_checksum
from rlhf_support.runs.run_folder import choose_folder
from rlhf_support.runs.metrics import held_out_metrics, response_metrics, sampler_metrics
from rlhf_support.runs.logs import evaluation_is_due, open_log, record, record_evaluation, save_if_due, updates_left
from rlhf_support.runs.setting_up import Task, for_evaluation, load_run, read_task, run_command
from rlhf_support.runs.sampler_check import check_sampler
