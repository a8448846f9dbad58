"""Jacobians of a defence's non-differentiable steps, learned by probing, for BPDA (Athalye et al., ICML 2018).

Each is a `LearnedJacobian` (interface.py). Most go from the defence's input to the base model's:

    dense.py       one matrix for all small images
    traced.py      one filter and a move of each pixel, for large images or a random defence
    bank.py        one matrix for each branch of the defence, mostly learned by local.py
    per_step.py    measured again at each point, for a filter that adapts to the image
    choice.py      which of those a defence gets

features.py has one that goes from the base model's output to the defence's.
"""
