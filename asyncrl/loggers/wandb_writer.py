"""Writes metrics to Weights & Biases."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asyncrl.config import Config
from asyncrl.parallel.heartbeat import worker_context
from asyncrl.utils.files import WriteError, write_atomically
from asyncrl.utils.masking import SecretMasker

_FINISH_TIMEOUT_SECONDS = 15.0  # what is not uploaded by then stays on disk for `wandb sync`


class WandbWriter:
    """Logs all training sessions of a run to one wandb run, with `steps` as the charts' axis.

    wandb's internal step only counts records: wandb drops a record whose step has decreased, as
    `steps` does after a resume from an older checkpoint.

    Args:
        active_run: A wandb run that the caller of `fit` has started, and will finish.
    """

    offset_file_name = ".WandbSink.position"

    def __init__(self, config: Config, active_run: Any = None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._directory, self._owns_run = Path(str(config.run_dir)), active_run is None
        self._masker = SecretMasker(asdict(config), sys.argv)
        self._metadata_file = path = self._directory / "wandb.json"
        metadata = json.loads(path.read_bytes()) if path.exists() else {}
        self._run = self._start_run(config, metadata.get("id")) if self._owns_run else active_run
        self.is_new = metadata.get("id") != self._run.id
        self._record_count = max(0 if self.is_new else metadata["rows"], self._run.step)
        # wandb warns about each of a sweep's values that is set again.
        swept_keys = set(self._run.config.keys()) if self._run.sweep_id else set()
        options = {k: v for k, v in asdict(config).items() if k not in swept_keys}
        self._run.config.update(self._masker.mask_value(options), allow_val_change=True)
        self._run.define_metric("*", step_metric="steps")
        self._run.define_metric("return_by_seconds", step_metric="seconds", overwrite=True)

    def log(self, steps: int, scalars: dict[str, float], videos: dict[str, Path]) -> None:
        import wandb

        record: dict[str, Any] = dict(scalars)
        if "return_mean" in scalars:
            record["return_by_seconds"] = scalars["return_mean"]
        for name, path in videos.items():
            record[name] = wandb.Video(str(path), format="mp4" if path.suffix == ".mp4" else "gif")
        self._run.log(record, step=self._record_count, commit=True)
        self._record_count += 1
        metadata = {"id": self._run.id, "rows": self._record_count}
        with suppress(WriteError):  # it is written again with the next record
            write_atomically(self._metadata_file, json.dumps(metadata).encode())

    def close(self, summary: dict[str, Any]) -> None:
        import wandb

        self._run.summary.update(summary)
        if self._owns_run:
            self._run.finish(exit_code=0 if summary else 1)
            wandb.teardown()

    def _start_run(self, config: Config, run_id: str | None) -> Any:
        import wandb

        send_message = worker_context.get().send_message
        settings = wandb.Settings(
            silent=True, console="off", finish_timeout=_FINISH_TIMEOUT_SECONDS
        )
        self._mask_metadata(settings)
        labels = {
            "project": config.wandb,
            "entity": config.wandb_entity,
            "group": config.wandb_group,
            "tags": config.wandb_tags or None,
            "name": self._directory.resolve().name,
        }
        options: dict[str, Any] = self._masker.mask_value(labels) | {
            "id": os.environ.get("WANDB_RUN_ID", run_id),  # a sweep's agent sets it
            "resume": "allow",  # offline it is recorded, and makes `wandb sync` append to the run
            "dir": self._directory,
            "settings": settings,
        }
        mode = wandb.setup(settings).settings.mode
        if mode in ("offline", "dryrun", "disabled"):
            reason = f"is in {mode} mode"
        elif not wandb.login(prompt=False, verify=False):
            reason = "has no login"
        else:
            try:
                run = wandb.init(**options)
                send_message(f"wandb: {run.url}")
                return run
            except wandb.Error as error:
                reason = f"could not start ({error})"
        if mode != "disabled":
            paths = shlex.quote(str(self._directory / "wandb")) + "/offline-run-*"
            send_message(f"wandb {reason}, so it records offline; upload with: wandb sync {paths}")
        return wandb.init(mode="disabled" if mode == "disabled" else "offline", **options)

    def _mask_metadata(self, settings: Any) -> None:
        """Mask what wandb collects by itself. This process is the writer's own."""
        masker, directory = self._masker, str(self._directory.resolve())
        sys.argv[1:] = masker.mask_value(sys.argv[1:])
        names = [name for name in os.environ if name.startswith("SLURM_")]
        names += os.environ.keys() & {"WANDB_NOTES", "WANDB_JOB_TYPE"}
        os.environ.update(masker.mask_value({name: os.environ[name] for name in names}))
        if masker.mask_value(directory) != directory:  # the metadata includes this path
            settings.x_disable_meta = True
        with suppress(OSError, subprocess.CalledProcessError):  # no git, repository or remote
            command = ["git", "-C", directory, "config", "--get", "remote.origin.url"]
            url = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
            if masker.mask_text(url) != url:  # wandb keeps the user name, which may be a token
                settings.git_remote_url = masker.mask_text(url)
