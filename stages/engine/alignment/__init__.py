"""What PPO, GRPO and DPO are built from. Each algorithm is in its stage's file, such as `stages/ppo.py`.

Pure maths:    losses, advantages (GAE), kl_control (the adaptive KL controller)
Models:        context (the policy and its scorers), reference, critic
Sampling:      answers, rollouts
The loop:      trainer, on_policy, guard, ptx, final_eval
"""
