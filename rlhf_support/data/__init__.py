"""The part `data` of the support package."""

from rlhf_support.data.templates import encode, has_chats
from rlhf_support.data.stop_tokens import find_stop_ids, text_stops
from rlhf_support.data.replay import pad_responses, recorded_rows
from rlhf_support.data.prompt_ids import next_prompts, pad_prompts
from rlhf_support.data.response_ids import Comparison, read_comparisons, split_by_prompt
