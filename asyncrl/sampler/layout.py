"""The positions of envs and timesteps in the sampler's buffers."""

from dataclasses import dataclass

from asyncrl.spec import Arrays


@dataclass(frozen=True)
class Layout:
    """Describes two buffers, which both consist of blocks of `group_size` rows.

    The step buffer has one block per env group: each env's latest step and the action for it. The
    trajectory buffer has `slot_count` slots, each with one block per timestep of a chunk.
    """

    group_count: int
    group_size: int
    rollout_length: int
    slot_count: int

    @property
    def env_count(self) -> int:
        return self.group_count * self.group_size

    @property
    def trajectory_row_count(self) -> int:
        return self.slot_count * (self.rollout_length + 1) * self.group_size

    def get_block_index(self, slot: int, timestep: int) -> int:
        return slot * (self.rollout_length + 1) + timestep

    def get_rows(self, block_index: int) -> slice:
        return slice(block_index * self.group_size, (block_index + 1) * self.group_size)

    def get_views(self, buffer: Arrays, block_index: int) -> Arrays:
        """Return the [group_size, ...] view of one block of each field."""
        return {name: array[self.get_rows(block_index)] for name, array in buffer.items()}
