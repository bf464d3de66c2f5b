"""A config imports this so that runs which start together take the GPU in turns, as sharing it slows them badly."""

from filelock import FileLock
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner


@HOOKS.register_module()
class TakeTurns(Hook):
    """This waits for the GPU after the first step, in which libraries load and kernels are built."""

    def __init__(self, path: str) -> None:
        self._turn = FileLock(path)

    def _after_iter(self, runner: Runner, batch_idx: int, *_: object, **__: object) -> None:
        if not self._turn.is_locked:
            self._turn.acquire()

    def after_run(self, runner: Runner) -> None:
        self._turn.release()
