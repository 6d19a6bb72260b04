"""Maps the option names of Stable-Baselines3, CleanRL, Sample Factory and RLlib to asyncrl's."""

_FOREIGN_NAMES = {
    "--env": "env_id env_name gym_id task",
    "--algo": "algorithm",
    "--run-dir": "train_dir experiment exp_name log_dir logdir log_folder save_path resume",
    "--steps": "total_timesteps n_timesteps timesteps total_steps train_for_env_steps max_steps",
    "--seconds": "train_for_seconds",
    "--target-return": "reward_threshold",
    "--checkpoint-seconds": "save_every_sec save_freq",
    "--envs": "num_envs n_envs num_envs_per_worker num_envs_per_env_runner",
    "--rollout": "n_steps num_steps recurrence train_freq train_frequency rollout_fragment_length",
    "--minibatch": "batch_size minibatch_size num_minibatches num_batches_per_epoch",
    "--epochs": "n_epochs num_epochs update_epochs num_sgd_iter",
    "--workers": "num_workers num_env_runners",
    "--ring": "worker_num_splits",
    "--mode": "async_rl serial_mode vec_env",
    "--device": "cuda",
    "--stall-seconds": "heartbeat_reporting_interval",
    "--lr": "learning_rate policy_lr q_lr",
    "--lr-schedule": "anneal_lr",
    "--kl-target": "target_kl lr_schedule_kl_threshold",
    "--max-grad-norm": "grad_clip",
    "--gamma": "discount discount_factor",
    "--gae-lambda": "lambda lam",
    "--advantage": "with_vtrace",
    "--entropy": "ent_coef entropy_coef entropy_coeff exploration_loss_coeff",
    "--value-weight": "vf_coef value_loss_coeff vf_loss_coeff",
    "--clip": "clip_range clip_coef clip_param ppo_clip_ratio",
    "--normalize-observations": "normalize_input norm_obs normalize",
    "--normalize-returns": "norm_reward",
    "--encoder": "policy encoder_conv_architecture",
    "--hidden": "net_arch policy_kwargs encoder_mlp_layers encoder_conv_mlp_layers fcnet_hiddens",
    "--activation": "activation_fn nonlinearity",
    "--core": "use_rnn rnn_type use_lstm",
    "--core-size": "rnn_size lstm_hidden_size",
    "--critic": "actor_critic_share_weights",
    "--replay-size": "buffer_size",
    "--replay-warmup": "learning_starts",
    "--replay-ratio": "gradient_steps",
    "--target-period": "tau target_update_interval target_network_frequency",
    "--exploration": "end_e exploration_final_eps exploration_noise",
    "--exploration-steps": "exploration_fraction",
    "--atoms": "n_atoms",
    "--value-range": "v_min v_max",
    "--policies": "num_policies with_pbt",
    "--generation-steps": "pbt_period_env_steps",
    "--wandb": "track with_wandb wandb_project wandb_project_name",
    "--wandb-entity": "wandb_user",
    "--tensorboard": "tensorboard_log",
    "--eval-seconds": "eval_freq",
    "--eval-episodes": "n_eval_episodes",
    "--eval-video": "capture_video",
}
FLAGS_BY_FOREIGN_NAME = {
    name: flag for flag, names in _FOREIGN_NAMES.items() for name in names.split()
}
# Where the value cannot simply be copied.
_NOTES = {
    "n_steps": "the steps per env in a batch; --n-step is the length of an off-policy target",
    "batch_size": "the steps per gradient update; a batch is --envs x --rollout steps",
    "num_minibatches": "a size in steps, not a count",
    "num_batches_per_epoch": "a size in steps, not a count",
    "num_envs_per_worker": "the total over all workers",
    "num_envs_per_env_runner": "the total over all workers",
    "train_for_env_steps": "which counts agent decisions, not frames",
    "gradient_steps": "the replayed steps per collected step",
    "tau": "which is 1 / tau",
    "exploration_fraction": "in steps",
    "target_kl": "with --lr-schedule kl, which adapts the rate instead of ending the epoch",
    "save_freq": "in seconds",
    "eval_freq": "in seconds",
}


def get_option_hint(foreign_name: str) -> str | None:
    """Return the flag and keyword that replace another trainer's option, or None."""
    if (flag := FLAGS_BY_FOREIGN_NAME.get(foreign_name)) is None:
        return None
    hint = f"use {flag} ({flag[2:].replace('-', '_')} in Python and TOML)"
    return f"{hint}, {_NOTES[foreign_name]}" if foreign_name in _NOTES else hint
