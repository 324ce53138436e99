"""The part `scoring` of the support package."""

from rlhf_support.scoring.reward_models import RewardModel
from rlhf_support.scoring.total_score import call_rewards
from rlhf_support.scoring.episodes import Turns
from rlhf_support.scoring.user_functions import response_texts, turn_texts
from rlhf_support.scoring.answers import grade
