"""The tokens on which one expert is tuned, and those on which it is judged."""

from dataclasses import dataclass

import torch

from m3q.models.layer import Assignment

_FEWEST_TOKENS = 512
_MOST_TOKENS = 16384
_HELD_OUT_SHARE = 16  # one token in this many
_MOST_HELD_OUT = 512


@dataclass(frozen=True)
class ExpertTokens:
    tokens: torch.Tensor  # in random order; the held-out ones come last
    routing: torch.Tensor  # F32 [tokens, 1]; zero for a token that did not choose this expert
    # The routing weight, not its square as the loss has it: the square leaves too few tokens that count.
    token_weights: torch.Tensor  # F32 [tokens, 1]
    fitted: int
    generator: torch.Generator

    @classmethod
    def draw(cls, assignment: Assignment, all_tokens: int, seed: int) -> "ExpertTokens":
        tokens, routing, device = assignment.tokens, assignment.weights, assignment.tokens.device
        generator = torch.Generator(device).manual_seed(seed)
        token_weights = (routing / routing.mean()).nan_to_num_(1.0).clamp_min_(1e-3)
        if (missing := _FEWEST_TOKENS - len(tokens)) > 0:
            # An expert that this text seldom reaches is shown other experts' tokens, at half weight.
            tokens = torch.cat([tokens, torch.randint(all_tokens, (missing,), generator=generator, device=device)])
            routing = torch.cat([routing, routing.new_zeros(missing, 1)])
            token_weights = torch.cat([token_weights, token_weights.new_full((missing, 1), 0.5)])
        kept = torch.randperm(len(tokens), generator=generator, device=device)[:_MOST_TOKENS]
        held_out = min(len(kept) // _HELD_OUT_SHARE, _MOST_HELD_OUT)
        return cls(tokens[kept], routing[kept], token_weights[kept], len(kept) - held_out, generator)

    @property
    def seed(self) -> int:
        """The seed of this expert's own generator."""
        return self.generator.initial_seed()

    @property
    def fit(self) -> slice:
        return slice(0, self.fitted)

    @property
    def held_out(self) -> slice:
        return slice(self.fitted, None)

    def batches(self, steps: int, size: int) -> torch.Tensor:
        """Draw `[steps, size]` positions in `tokens`, in proportion to `token_weights`, so a batch needs no weights."""
        odds = self.token_weights[self.fit, 0]
        return torch.multinomial(odds, steps * size, replacement=True, generator=self.generator).view(steps, size)
