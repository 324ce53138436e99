# A preset sets only the algorithm. These commands add the published sizes, and have not been run. Copy the one that
# you want. The data files are yours to supply.

# OpenAI's sentiment and descriptiveness tasks, from their label file of that task and a file of book passages:
python rewards.py --model openai-community/gpt2 --dataset offline_5k.json --batch_size 32 --learning_rate 5e-5 \
    --normalize_samples 512 --output_dir runs/books_rm
torchrun --nproc-per-node 8 ppo.py --preset openai2019 --model openai-community/gpt2 --reward_funcs runs/books_rm --dataset books.txt \
    --prompt_start_token . --prompt_end_token . --max_prompt_length 64 --response_length 24 --stop_after 16 \
    --batch_size 512 --num_updates 1954 --num_epochs 4 --num_mini_batches 1 --learning_rate 1e-5 \
    --normalize_scores false

# Their TL;DR task, whose prompts are 500 tokens of text and a suffix:
python rewards.py --model openai-community/gpt2 --dataset online_45k.json --batch_size 16 --learning_rate 2.5e-5 \
    --prompt_suffix $'\n\nTL;DR:' --max_length 640 --normalize_samples 256 --output_dir runs/tldr_rm
torchrun --nproc-per-node 8 ppo.py --preset openai2019 --model openai-community/gpt2 --reward_funcs runs/tldr_rm --dataset posts.jsonl \
    --prompt_suffix $'\n\nTL;DR:' --max_prompt_length 506 --response_length 75 --stop_token $'\n' --stop_after 55 \
    --batch_size 32 --num_updates 31250 --num_epochs 4 --num_mini_batches 1 --learning_rate 2e-6 \
    --kl_coef 0.03 --kl_target 0 --whiten_rewards false --normalize_scores false

# For CNN/Daily Mail, change these: --prompt_prefix $'Article:\n\n' --prompt_end_token $'\n' --max_prompt_length 509
# --temperature 0.5 --kl_coef 0.01.

# The N+ paper starts from a model that was already fine-tuned on summaries. It shortens a long post by whole
# paragraphs, so do that first, and give each prompt as SUBREDDIT: r/...\n\nTITLE: ...\n\nPOST: ...\n\nTL;DR:.
python rewards.py --preset tldr2024 --model my_sft --dataset pairs.jsonl --batch_size 64 --learning_rate 3e-6 \
    --max_length 638 --output_dir runs/n_plus_rm
torchrun --nproc-per-node 8 ppo.py --preset tldr2024 --model my_sft --reward_funcs runs/n_plus_rm --dataset posts.jsonl \
    --max_prompt_length 512 --response_length 53 --batch_size 512 --num_updates 1953 --num_epochs 4 \
    --num_mini_batches 1 --learning_rate 3e-6 --bf16 true

# GRPO and DAPO, with a model and problems of yours. DAPO's 20 warm-up rollouts have no flag, and its rewards are ±1.
torchrun --nproc-per-node 8 grpo.py --model my_model --dataset problems.jsonl --batch_size 1024 --num_generations 64 \
    --response_length 1024 --temperature 1 --learning_rate 1e-6 --bf16 true
torchrun --nproc-per-node 8 grpo.py --preset dapo --model my_model --dataset problems.jsonl --batch_size 8192 \
    --num_generations 16 --num_mini_batches 16 --response_length 20480 --overlong_buffer 4096 --temperature 1 \
    --learning_rate 1e-6 --reward_weights 2 --micro_batch_size 1 --activation_checkpointing true --bf16 true
