"""Measuring what a model's ops, stages, transfers and cuts cost on real devices."""

from placement.envs.profiling.file import load_profile, save_profile
from placement.envs.profiling.profile import profile_costs

__all__ = ["load_profile", "profile_costs", "save_profile"]
