"""Heads: from groups to their devices. None has the number of devices in its weights."""

from placement.learn.heads.independent import IndependentHead
from placement.learn.heads.replay import ReplayHead
from placement.learn.heads.rnn import RNNHead
from placement.learn.heads.stepwise import StepwiseHead

HEADS = {"mlp": IndependentHead, "stepwise": StepwiseHead, "replay": ReplayHead, "rnn": RNNHead}
