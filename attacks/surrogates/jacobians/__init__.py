"""Jacobians of a defence's non-differentiable steps, learned by probing, for BPDA (Athalye et al., ICML 2018).

Each is a `LearnedJacobian` (interface.py), and goes from the defence's input to the base model's:

    dense.py       one matrix for all small images
    traced.py      one filter and a move of each pixel, for large images
    bank.py        one matrix for each branch of the defence, mostly learned by local.py
    per_step.py    measured again at each point, for a filter that adapts to the image
    choice.py      which of those a defence gets
"""
