"""PPO: rollouts, advantages, minibatches, the loss and the update."""
