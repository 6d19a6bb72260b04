"""Reproduces Atari's training protocol around an actor, for `Agent` and the ONNX export.

The wrappers use only torch, so that they can be traced, and because NumPy's and torch's thread
pools contend when calls alternate.
"""

from typing import Any

import gymnasium
import torch
from torch import Tensor, nn

from asyncrl.artifacts.checkpoint import Checkpoint
from asyncrl.envs.atari.lives import FIRE_ACTION
from asyncrl.envs.atari.palette import LUMA, compute_area_weights
from asyncrl.envs.atari.state import HEIGHT, WIDTH
from asyncrl.errors import OptionError
from asyncrl.protocols import Actor
from asyncrl.spec import DONE, Arrays

_BREAKOUT_LIVES_BOX = 5, 15, 100, 112  # the top, bottom, left and right of the life count


def get_action_repeat(checkpoint: Checkpoint, frameskip: int | None) -> int:
    """Return the number of env steps per decision, in an env that skips `frameskip` frames.

    If `frameskip` is None, the env is the run's own.
    """
    spec, config = checkpoint.spec, checkpoint.config
    if not spec.atari:
        if frameskip is not None:
            raise OptionError("frameskip is only for Atari")
        return 1
    from asyncrl.envs.atari.protocol import skips_no_frames  # imports ale-py

    if frameskip not in (None, 1, spec.frames_per_step):
        raise OptionError(f"frameskip must be 1 or {spec.frames_per_step}, not {frameskip!r}")
    is_single = frameskip == 1 if frameskip else skips_no_frames(config.env, config.env_kwargs)
    return spec.frames_per_step if is_single else 1


class AtariActor(nn.Module):
    """An actor whose `obs` is a frame stack, or a screen of the env without preprocessing.

    Args:
        screen_shape: [H, W, 3] or [H, W] of a screen, or None for a stack in the stored layout.
        action_repeat: The number of screens per decision. The last two are max-pooled.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        actor: Actor,
        screen_shape: tuple[int, ...] | None,
        action_repeat: int,
    ) -> None:
        super().__init__()
        settings, stack_shape = _get_settings(checkpoint), checkpoint.spec.observations["obs"].shape
        self.model, self.state_size = actor.model, actor.state_size
        self._actor, self._life_fire_steps = actor, settings["life_fire_steps"]
        can_fire = self._life_fire_steps and stack_shape[2] > 1
        self._fire_condition = _FIRE_CONDITIONS.get(settings["game"]) if can_fire else None
        self.screen_stack = ScreenStack(screen_shape, stack_shape) if screen_shape else None
        if screen_shape and self.screen_stack:
            self._action_repeat = action_repeat
            self._reset_fire_steps = int(settings["use_fire_reset"])
            is_pooling = action_repeat > 1 and settings.get("maxpool", True)
            pooled_size = screen_shape[0] * screen_shape[1] if is_pooling else 0
            # The last three are the step count, the repeated action and its reward so far.
            self._state_sizes = actor.state_size, self.screen_stack.state_size, pooled_size, 1, 1, 1
            self.state_size = sum(self._state_sizes)

    def act(self, step: Arrays, greedy: bool = False) -> tuple[Arrays, Tensor]:
        """As `Actor.act`, but `action` may be the only record."""
        if not self.screen_stack:
            return self._act_on_stack(step, greedy)
        state = step["state"] * (step["done_flags"] & DONE == 0).unsqueeze(1)
        actor_state, frames, previous_screen, step_count, action, reward = state.split_with_sizes(
            self._state_sizes, 1
        )
        step_index = step_count - self._reset_fire_steps  # 0 at the first decision
        is_decision = (step_index >= 0) & (step_index % self._action_repeat == 0)
        action = torch.where(step_index < 0, FIRE_ACTION, action)
        reward = (reward + step["reward"].unsqueeze(1)) * (step_index > 0)
        screen = pooled_screen = self.screen_stack.convert_to_gray(step["obs"])
        if previous_screen.shape[1]:
            pooled_screen = screen.flatten(1).maximum(previous_screen * (step_index > 0))
            pooled_screen, previous_screen = pooled_screen.view_as(screen), screen.flatten(1)
        if torch.compiler.is_exporting() or is_decision.any():
            stack, next_frames = self.screen_stack(pooled_screen, frames)
            inputs = {"obs": stack, "state": actor_state, "reward": reward.squeeze(1)}
            records, next_actor_state = self._act_on_stack(step | inputs, greedy)
            action = torch.where(is_decision, records["action"].unsqueeze(1).float(), action)
            frames = torch.where(is_decision, next_frames, frames)
            if actor_state.shape[1]:
                actor_state = torch.where(is_decision, next_actor_state, actor_state)
        parts = actor_state, frames, previous_screen, step_count + 1, action, reward * ~is_decision
        next_state = torch.cat([part for part in parts if part.shape[1]], 1)
        return {"action": action.squeeze(1).long()}, next_state

    def _act_on_stack(self, step: Arrays, greedy: bool) -> tuple[Arrays, Tensor]:
        records, state = self._actor.act(step, greedy)
        if not self._fire_condition:
            return records, state
        must_fire = self._fire_condition(step["obs"], self._life_fire_steps)
        return {"action": torch.where(must_fire, FIRE_ACTION, records["action"])}, state


class ScreenStack(nn.Module):
    """Converts Atari screens to grayscale, downsamples them and stacks the latest frames."""

    def __init__(self, screen_shape: tuple[int, ...], stack_shape: tuple[int, ...]) -> None:
        super().__init__()
        height, width, frame_count = stack_shape
        self._state_shape = height, width, frame_count - 1
        self.state_size = height * width * (frame_count - 1)
        self.luma = nn.Buffer(torch.tensor(LUMA))
        self.row_weights = nn.Buffer(torch.tensor(compute_area_weights(height, screen_shape[0])))
        self.col_weights = nn.Buffer(torch.tensor(compute_area_weights(width, screen_shape[1]).T))

    def convert_to_gray(self, screens: Tensor) -> Tensor:
        """Return the [B, H, W] float32 gray levels of [B, H, W, 3] RGB or [B, H, W] `screens`."""
        return ((screens.double() @ self.luma).round() if screens.dim() == 4 else screens).float()

    def forward(self, screens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Append `screens` to the frame stacks.

        Args:
            screens: [B, H, W, 3] RGB or [B, H, W] grayscale screens.
            state: [B, state_size] previous frames; zeros at the start of an episode.

        Returns:
            [B, *stack_shape] uint8 stacks, and the next state.
        """
        gray = self.convert_to_gray(screens).double()
        frames = (self.row_weights @ gray @ self.col_weights).round().float()
        previous_frames = state.reshape(state.shape[0], *self._state_shape)
        stacks = torch.cat([previous_frames, frames.unsqueeze(3)], 3)
        return stacks.to(torch.uint8), stacks[..., 1:].flatten(1)


def _is_lives_display_changed(stacks: Tensor, step_count: int) -> Tensor:
    """Return [B] booleans: whether Breakout's life count changed in the last `step_count` steps."""
    (top, bottom, left, right), (_, height, width, _) = _BREAKOUT_LIVES_BOX, stacks.shape
    rows = slice(top * height // HEIGHT, bottom * height // HEIGHT + 1)
    columns = slice(left * width // WIDTH, right * width // WIDTH + 1)
    return ~_is_static(stacks[:, rows, columns], step_count)


def _is_static(stacks: Tensor, step_count: int) -> Tensor:
    """Return [B] booleans: whether the newest frame equals that `step_count` steps earlier."""
    frames = stacks[..., -step_count - 1 :].float()
    return (frames[..., 0] - frames[..., -1]).abs().sum((1, 2)) == 0


# For the games that wait for FIRE after a lost life, how [B, H, W, depth] stacks show it.
_FIRE_CONDITIONS = {"breakout": _is_lives_display_changed, "yars_revenge": _is_static}


def _get_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the run's `AleVecEnv` keywords. It imports no module that the run names."""
    from asyncrl.envs.atari.protocol import resolve_ale_settings  # registers ale-py's ids

    env_id = checkpoint.config.env.rpartition(":")[2]
    gym_spec = gymnasium.registry.get(env_id)
    if gym_spec and (settings := resolve_ale_settings(gym_spec, checkpoint.config.env_kwargs)):
        return settings
    raise OptionError(f"{env_id} is not registered as it was in training; import its module first")
