"""Where it runs: clusters, costs, plans, the simulator, executors and Gymnasium environments."""

import gymnasium

gymnasium.register("placement/OneShot-v0", "placement.envs.gym.one_shot:OneShotEnv")
gymnasium.register("placement/Refine-v0", "placement.envs.gym.refine:RefineEnv")
