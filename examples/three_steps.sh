# The three steps of RLHF with the short scripts: SFT, a reward model, and PPO against it.
#
# With no flags, PPO does as OpenAI did: it ends a response at a full stop, and samples on past it. But SFT has taught
# this model to end with EOS, so the third command stops there. Its strong KL penalty and small steps keep the responses
# varied. With a weaker penalty, more and more of them end in the reward model's favourite word.
set -e
python minimal/sft.py --output_dir runs/sft
python minimal/reward_model.py --model runs/sft --output_dir runs/rm
python minimal/ppo.py --model runs/sft --reward_funcs runs/rm --output_dir runs/ppo \
    --stop_token eos --generate_past_stop false --kl_coef 0.5 --learning_rate 5e-5 --num_updates 16
