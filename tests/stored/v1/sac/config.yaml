model:
  path: null
  hidden:
  - 4
env:
  id: Pendulum-v1
  kwargs: {}
  variants: []
  max_episode_steps: null
algorithm:
  name: sac
  gamma: 0.99
  lam: null
  clip: null
  entropy_coef: null
  epochs: null
  robustness_coef: null
  buffer_size: 1000000
  random_steps: 16
  updates_per_step: 1.0
  tau: 0.005
  alpha: 1.0
  target_entropy: null
  policy_delay: null
  exploration_noise: null
  target_noise: null
  target_noise_clip: null
rollout:
  steps: 16
  envs: 1
  workers: 1
train:
  steps: 3
  val_every: 0
  checkpoint_every: 50
  timeout: 3600.0
  max_restarts: 3
  val_episodes: 1
  lr: 0.001
  critic_lr: 0.001
  batch_size: 8
  max_grad_norm: .inf
  threads: 1
run:
  dir: null
  seed: 0
log:
  samples: 0
  tensorboard: false
  wandb: false
  wandb_project: null
  wandb_name: null
