"""The Gymnasium environments, and the batched scoring that they share with the trainers."""
