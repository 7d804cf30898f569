"""GaLore: Adam along the gradient's leading singular vectors."""

from downslope.algorithms import projections
from downslope.algorithms.adam import uncorrected_ratio
from downslope.algorithms.adamw_hf import DEPRECATION_FLAG, correction, eps_at
from downslope.algorithms.base import Pass, ProjectedPass, Stage, Step, TorchStage, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.matrices import copy_gradient, scaled_work
from downslope.algorithms.other_names import Alias, Argument, OtherNames, refused
from downslope.algorithms.products import product
from downslope.algorithms.projections import (
    KEYS,
    LAYERWISE,
    LEFT,
    RIGHT,
    Projected,
    ProjectionOptions,
)
from downslope.algorithms.registry import register_optimizer
from downslope.ir.tracing import Hyperparameters, State

_ARGUMENTS = "lr betas eps weight_decay correct_bias no_deprecation_warning"
_8BIT_ARGUMENTS = """lr betas eps weight_decay amsgrad optim_bits args min_8bit_size
    percentile_clipping block_wise is_paged"""


class GaLoreOptions(ProjectionOptions):
    pass


def adapt(state: State, hp: Hyperparameters) -> None:
    state.projected = uncorrected_ratio(state, hp, state.projected)


def project_back(step: Step) -> None:
    x, bases = step.scratch("projected"), projections.read_bases(step)
    out = projections.matrices(step)
    if LEFT in bases:
        x = product(bases[LEFT], x, out=None if RIGHT in bases else out)
    if RIGHT in bases:
        product(x, bases[RIGHT], out=out)


@register_optimizer
class GaLore(Projected[GaLoreOptions]):
    """Runs Adam on the gradient's projection onto its top singular vectors.

    - Use: Full-parameter training when Adam's state does not fit. If you pass the model, GaLore
      updates the hidden matrices, and the `fallback` optimizer updates the rest. The default
      fallback, `adamw_hf`, inherits the options that the two share. Set `fallback` to null to use
      none.
    - Memory: For an m by n matrix with m <= n, two moments of `rank` by n, and a projection of m by
      `rank`. `state_bits` applies to the moments.
    - Tuning: Start with a `rank` of a quarter of the model's width. The paper pretrains with a
      learning rate of 0.01.
    - Pitfalls: Recomputing the projection takes an SVD of every matrix, which is slow. The moments
      carry over to the new projection, so results depend on the signs that the SVD picks, and
      differ between kinds of hardware.
    - Paper: Zhao and others, arXiv 2403.03507.
    """

    name = "galore"
    options = GaLoreOptions
    projected_scratch = ("projected",)
    keyword_only = ("correct_eps", *KEYS)
    positional_flags = ("no_deprecation_warning",)
    other_names = OtherNames(
        types={"galore_adamw": {}},
        classes=[
            Alias("GaLoreAdamW", "galore_torch.GaLoreAdamW", "{}", (*_ARGUMENTS.split(),)),
            Alias(
                "GaLoreAdamW8bit",
                "galore_torch.GaLoreAdamW8bit",
                "{}_8bit",
                (*_8BIT_ARGUMENTS.split(),),
                defaults={"eps": 1e-8, "weight_decay": 0.01, "correct_eps": True},
            ),
        ],
        arguments=DEPRECATION_FLAG | {"amsgrad": Argument(bool, False, refused("leave it out"))},
        trainer=lambda keys: keys.optim_args(*KEYS),
        lacking={
            "galoreadamw(8bit)?layerwise": LAYERWISE.format("galore"),
            "galoreadafactor.*": "GaLore on Adafactor. Use galore_adamw, or adafactor",
        },
    )
    contract_hints = ContractHints(
        needs={"proj_type": {"rank": 3}},
        values={"rank": [3], "update_proj_gap": [5], "proj_type": ["reverse_std", "left", "right"]},
        shapes=[(9, 20), (20, 7), (9, 20), (8, 8)],
        all_stages={"update_proj_gap": 2},
    )

    def stages(self, options: GaLoreOptions, step: Step) -> list[Stage]:
        if 0 in step.shape:
            return []
        refresh = projections.find_singular_vectors if projections.is_due(step) else None
        return [
            Pass(copy_gradient),
            projections.projection(refresh),
            ProjectedPass(adapt, eps=eps_at(options, step.t)),
            TorchStage(project_back, same_at_every_step=True),
            Update(scaled_work, factor=options.scale * correction(options, step.t)),
        ]
