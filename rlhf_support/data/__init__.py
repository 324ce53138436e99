"""From a user's file to token ids. Every script and tool reads its data here, so one file gives the same ids in all.

formats          the rows of a file, a folder or a data set on the hub
layouts          the prompt and the responses in a row
templates        chat templates
prompt_ids       encoding prompts, holding some out, and drawing the rest
response_ids     encoding demonstrations and comparisons
stop_tokens      the tokens and the text that end a turn
replay           responses that were sampled elsewhere
short_scripts    what --dataset calls in minimal/
"""

from rlhf_support.data.formats import decode, read_rows
from rlhf_support.data.layouts import Entry, Skipped
from rlhf_support.data.templates import encode, has_chats, special_tokens
from rlhf_support.data.prompt_ids import hold_out, keep_start, make_examples, next_prompts, pad_prompts, prompt_lengths
from rlhf_support.data.prompt_ids import prompt_width, read_prompts
from rlhf_support.data.response_ids import Comparison, read_comparisons, split_by_prompt
from rlhf_support.data.stop_tokens import find_stop_ids, text_stops
from rlhf_support.data.replay import pad_responses, read_replay, recorded_rows
from rlhf_support.data.short_scripts import comparisons, demonstrations, problems, prompts
