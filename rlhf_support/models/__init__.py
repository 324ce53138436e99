"""Loading a model, and running it on one device or many.

speed            tricks that change no result
saving           writing a model that works in plain transformers
loading          loading and copying models, and refusing those that would be trained wrongly
processes        sharing out rows under torchrun, and taking a step
forward_passes   running a model over whole responses, a token at a time, or as a classifier
"""

from rlhf_support.models.speed import speed_ups
from rlhf_support.models.saving import give_own_padding, planned_updates, save_model, saved_update
from rlhf_support.models.loading import check_context, check_embeddings, check_rotary_scaling, context_length
from rlhf_support.models.loading import declared_context, decoder_prefix, is_copy, load, load_model, load_policy
from rlhf_support.models.loading import load_reference, pick_device, take_policy
from rlhf_support.models.processes import copy_first_process, make_optimizer, map_rows, my_share, require_same
from rlhf_support.models.processes import same_random_numbers, start_processes, start_update, step_if_finite
from rlhf_support.models.processes import sum_over_processes
from rlhf_support.models.forward_passes import NO_LOGITS, Reader, adapt_inputs, classify, predict
