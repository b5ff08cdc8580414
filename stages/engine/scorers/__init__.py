"""Reward models, classifiers, reward functions and LLM judges behind one interface."""
