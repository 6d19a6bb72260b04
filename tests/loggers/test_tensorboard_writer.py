from pathlib import Path

from helpers import EVERY_BATCH, corrupt_all_but_oldest_checkpoint, fit_small_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import CounterEnv

import asyncrl


def test_writer_adds_earlier_records_and_purges_those_after_checkpoint():
    fit_small_run(CounterEnv, steps=32, tensorboard=True, **EVERY_BATCH)
    asyncrl.fit(run_dir="run", steps=64, tensorboard=False)
    asyncrl.fit(run_dir="run", steps=160, tensorboard=True)
    corrupt_all_but_oldest_checkpoint()
    asyncrl.fit(run_dir="run", steps=192)
    timestamps = [path.name.split(".")[3] for path in Path("run/tensorboard").iterdir()]
    assert len(set(timestamps)) == 3  # TensorBoard would order equal ones by pid
    events = EventAccumulator("run/tensorboard").Reload().Scalars("return_mean")
    assert [(event.step, event.value) for event in events] == [(s, 3) for s in range(32, 193, 32)]
