"""Policies that learn by REINFORCE. Each is an encoder, a grouper and a head; see docs/learning.md."""
