"""AdamW on fp32 master weights, with a moving average. Each data-parallel rank keeps and updates only its own part."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron_lite.errors import UserError
from megatron_lite.layout import Kind, Piece
from megatron_lite.model.initial import Read
from megatron_lite.model.kernels import AdamState, Kernels
from megatron_lite.parallel.buckets import Bucket
from megatron_lite.settings import StepSettings, TensorRole, tensor_role


class Shard:
    """This rank's part of a bucket, in every kind."""

    def __init__(self, bucket: Bucket, settings: StepSettings) -> None:
        self.bucket, self.pieces = bucket, list(bucket.own_pieces())
        self.stored = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        self.weights = bucket.groups.dp.own(bucket.weights)
        kinds: list[Kind] = ["exp_avg", "exp_avg_sq"]
        if self.stored != torch.float32:
            kinds.append("master")
        if settings.ema_decay is not None:
            kinds.append("ema")
        self.state = {kind: torch.zeros_like(self.weights, dtype=torch.float32) for kind in kinds if bucket.trained}
        self.master = self.state.get("master", self.weights)

    def load(self, read: Read) -> None:
        for piece, span in self.pieces:
            precise = read(piece.name, piece.box, "master")
            precise = read(piece.name, piece.box, "weights") if precise is None else precise
            if precise is None:
                raise UserError(f"the checkpoint has no tensor {piece.name}. Is it a checkpoint of this model?")
            self.master[span] = precise.flatten()
            for kind, tensor in self.state.items():
                if kind != "master":
                    found = read(piece.name, piece.box, kind)
                    tensor[span] = found.flatten() if found is not None else self.master[span] if kind == "ema" else 0
        self.publish(self.master)

    def publish(self, values: Tensor) -> None:
        """Make these the weights that the model computes with. The other ranks fetch them when next they need them."""
        # A CPU without bf16 arithmetic holds the rounded values in fp32.
        self.weights.copy_(values if self.weights.dtype == self.stored else values.to(self.stored))
        self.bucket.stale = True


class Optimizer:
    def __init__(self, buckets: list[Bucket], settings: StepSettings, kernels: Kernels) -> None:
        self.settings, self.kernels = settings, kernels
        self.shards = [Shard(bucket, settings) for bucket in buckets]
        self.trained = [shard for shard in self.shards if shard.bucket.trained]
        self.updates = 0
        self._owned_gradients: list[Tensor] = []
        self._groups = [AdamState([], [], [], [], decay) for decay in (settings.weight_decay, 0.0)]
        for shard in self.trained:
            gradients = shard.bucket.groups.dp.own(shard.bucket.gradients)
            for piece, span in shard.pieces:
                group = self._groups[tensor_role(piece.name) in settings.no_decay]
                group.weights.append(shard.master[span])
                group.gradients.append(gradients[span])
                group.exp_avgs.append(shard.state["exp_avg"][span])
                group.exp_avg_sqs.append(shard.state["exp_avg_sq"][span])
                if piece.owned:
                    self._owned_gradients.append(gradients[span])

    def load(self, read: Read, updates: int) -> None:
        self.updates = updates
        for shard in self.shards:
            shard.load(read)

    def state(self) -> Iterator[tuple[Kind, Piece, Tensor]]:
        for shard in self.shards:
            for piece, span in shard.pieces:
                if piece.owned:
                    yield "weights", piece, shard.weights[span].view(piece.shape).to(shard.stored)
                    yield from ((kind, piece, tensor[span].view(piece.shape)) for kind, tensor in shard.state.items())

    def zero_gradients(self) -> None:
        for shard in self.trained:
            shard.bucket.gradients.zero_()

    def squared_gradient_norm(self) -> Tensor:
        """This rank's term of it."""
        return self._sum_of_squares(self._owned_gradients)

    def squared_weight_norm(self, roles: tuple[TensorRole, ...] | None) -> Tensor:
        spans = ((shard, piece, span) for shard in self.shards for piece, span in shard.pieces if piece.owned)
        chosen = [shard.master[span] for shard, piece, span in spans if not roles or tensor_role(piece.name) in roles]
        return self._sum_of_squares([tensor.float() for tensor in chosen])

    def _sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        if not tensors:
            return torch.zeros((), dtype=torch.float64, device=self.kernels.device)
        if tensors[0].is_cpu:
            # On a CPU, torch's own norm is slower and drifts on long vectors.
            return torch.stack([run.dot(run) for tensor in tensors for run in tensor.split(2**20)]).double().sum()
        return torch.nn.utils.get_total_norm(tensors).double().square()

    def update(self, learning_rate: float, gradient_scale: float) -> None:
        self.updates += 1
        for group in self._groups:
            if group.weights:
                self.kernels.adam(group, self.updates, learning_rate, gradient_scale)
        for shard in self.trained:
            shard.publish(shard.master)
            if self.settings.ema_decay is not None:
                shard.state["ema"].lerp_(shard.master, 1 - self.settings.ema_decay)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within it, the model computes with the moving average."""
        assert self.settings.ema_decay is not None
        masters = [shard.master.clone() if shard.master is shard.weights else shard.master for shard in self.trained]
        for shard in self.trained:
            shard.publish(shard.state["ema"])
        try:
            yield
        finally:
            for shard, master in zip(self.trained, masters, strict=True):
                shard.publish(master)
