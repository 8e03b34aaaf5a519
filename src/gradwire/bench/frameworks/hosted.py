"""The contenders of a row that names a framework."""

from typing import Any

from gradwire.bench.case import Case
from gradwire.bench.contenders import MAX_NORM, Contender, Ddp, Gradwire
from gradwire.bench.frameworks.loop import Loop


class _Hosted(Contender):
    _loop: Loop

    def step(self) -> None:
        self._loop.step()

    def close(self) -> None:
        self._loop.close()

    def _host(self, ddp: dict[str, Any] | None, ours: dict[str, Any]) -> None:
        parts = self._work, self.model, self.optimizer, self._batches
        max_norm = None if self._case.clip == "none" else MAX_NORM
        self._loop = _loop_class(self._case)(*parts, max_norm=max_norm, ddp=ddp, ours=ours)


class HostedDdp(_Hosted, Ddp):
    def _parallelize(self) -> None:
        self._host(self._options(), {})


class HostedGradwire(_Hosted, Gradwire):
    def step(self) -> None:
        super().step()
        assert self._loop.wrapped is not None
        self._distributed = self._loop.wrapped

    def _parallelize(self) -> None:
        self._host(None, self._options())


def _loop_class(case: Case) -> type[Loop]:
    if case.framework == "lightning":
        from gradwire.bench.frameworks.lightning import LightningLoop

        return LightningLoop
    from gradwire.bench.frameworks.huggingface import TrainerLoop

    return TrainerLoop
