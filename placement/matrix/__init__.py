"""Train on each family of problems and test on each: the runs, their ratios, and a picture."""
