"""Calling rewards and environments, and checking answers.

typography       removing the typography around numbers
answers          reading a final answer, and grading it
user_functions   importing and calling the functions that the user brings
reward_models    loading them, and giving each the form that it learned from
episodes         turns and replies
total_score      calling each reward, and adding them up
"""

from rlhf_support.scoring.answers import grade
from rlhf_support.scoring.user_functions import import_file, name_of, response_texts, titled_functions, turn_texts
from rlhf_support.scoring.reward_models import RewardModel, load_reward
from rlhf_support.scoring.episodes import Turns, find_environment
from rlhf_support.scoring.total_score import call_rewards, find_rewards
