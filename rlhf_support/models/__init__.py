"""The part `models` of the support package."""

from rlhf_support.models.forward_passes import NO_LOGITS, Reader, adapt_inputs, classify, predict
from rlhf_support.models.processes import (
    make_optimizer,
    map_rows,
    my_share,
    same_random_numbers,
    start_update,
    step_if_finite,
    sum_over_processes,
)
from rlhf_support.models.loading import (
    check_context,
    check_embeddings,
    context_length,
    load,
    load_model,
    load_reference,
    pick_device,
)
from rlhf_support.models.speed import speed_ups
