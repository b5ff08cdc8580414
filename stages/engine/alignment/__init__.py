"""What PPO, GRPO and DPO are built from: rollouts, advantages, losses, the guard and the verdict."""
