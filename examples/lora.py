"""Train with LoRA, which needs `pip install peft` and a larger learning rate.

runs/lora/model then holds the adapters, for `peft.AutoPeftModelForCausalLM.from_pretrained`. Run this file again to
resume. The reference model shares the frozen weights' memory.
"""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import grpo

cfg = grpo.Config(learning_rate=3e-4, output_dir="runs/lora", resume=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(cfg.model), LoraConfig(r=8, target_modules="all-linear"))
run = grpo.train(cfg, model=model)
