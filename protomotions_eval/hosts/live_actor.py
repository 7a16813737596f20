"""A copy of the actor that an rsl_rl runner is training."""

from typing import Any

import torch
from torch import nn

from motion_lib.errors import InputError

_KNOWN_ACTORS = ("rsl_rl.models.mlp_model.MLPModel", "rsl_rl.models.rnn_model.RNNModel")


class ActorCopy(nn.Module):
    """The deterministic action of an `MLPModel` or `RNNModel`. Its context is the RNN's state, layer by layer.

    A copy leaves the actor's train mode and memory alone. It also stays at the addresses that recorded graphs read,
    which the actor does not: rsl_rl 5 gives its normaliser a new tensor on every update.
    """

    noise_size = 0

    def __init__(self, actor: Any) -> None:
        super().__init__()
        kind = type(actor)
        if f"{kind.__module__}.{kind.__name__}" not in _KNOWN_ACTORS:  # A subclass may compute anything.
            raise InputError(
                f"the actor is a {kind.__name__}, and only rsl_rl's MLPModel and RNNModel can be hooked; "
                "export it to ONNX as it trains, and use `protomotions-eval watch`"
            )
        exported = actor.as_jit()  # Deep copies of its parts.
        self.obs_normalizer, self.mlp, self.head = exported.obs_normalizer, exported.mlp, exported.deterministic_output
        self.rnn: nn.RNNBase | None = exported.rnn if actor.is_recurrent else None
        states = 2 if isinstance(self.rnn, nn.LSTM) else 1
        self._memory_shape = (0,) if self.rnn is None else (states, self.rnn.num_layers, self.rnn.hidden_size)
        self.context_size = torch.Size(self._memory_shape).numel()

    def follow(self, actor: Any) -> None:
        """Takes the actor's present weights, in place. With several ranks, all must call it, and all get rank 0's.

        In rsl_rl 5.4 each rank has a normaliser of its own, and rank 0's is the one in the checkpoint.
        """
        live = nn.ModuleDict({"obs_normalizer": actor.obs_normalizer, "mlp": actor.mlp, "head": self.head})
        if self.rnn is not None:
            live["rnn"] = actor.rnn.rnn
        weights = [{name: tensor.cpu() for name, tensor in live.state_dict().items()}]
        if torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(weights)
        self.load_state_dict(weights[0])

    def initial_context(self, noise: torch.Tensor) -> torch.Tensor:
        return noise.new_zeros(len(noise), self.context_size)

    def forward(self, observation: torch.Tensor, context: torch.Tensor | None = None) -> Any:
        latent = self.obs_normalizer(observation)
        if self.rnn is None or context is None:
            return self.head(self.mlp(latent))
        memory = context.unflatten(1, self._memory_shape).movedim(0, 2).contiguous()  # [states, layers, envs, width]
        is_lstm = isinstance(self.rnn, nn.LSTM)
        latent, state = self.rnn(latent[None], tuple(memory) if is_lstm else memory[0])
        memory = torch.stack(state) if is_lstm else state[None]
        return self.head(self.mlp(latent[0])), memory.movedim(2, 0).flatten(1)
